#pragma once

#include <string>

#include "optimizers/run.h"

namespace onnx_resume::report {

// One HTML page that loads nothing and runs nothing. It reads every tensor; failures are refusals.
std::string Page(const Run& run, const std::string& title, const std::string& obstacle);

}  // namespace onnx_resume::report
