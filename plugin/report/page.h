#pragma once

#include <string>

#include "plugin/report/describe.h"

namespace onnx_resume::report {

// One HTML page that loads nothing and runs nothing. It reads every tensor; failures are refusals.
std::string Page(const Run& run, const std::string& title, const Obstacles& obstacles);

}  // namespace onnx_resume::report
