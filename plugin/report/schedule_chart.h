#pragma once

#include <string>

#include "optimizers/run.h"

namespace onnx_resume::report {

// A figure for the rates, and one for each other hyperparameter that has a schedule. Each marks the present step.
std::string ScheduleCharts(const Run& run);

}  // namespace onnx_resume::report
