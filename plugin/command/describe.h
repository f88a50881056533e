#pragma once

#include "optimizers/run.h"
#include "optimizers/support/json.h"

namespace onnx_resume::command {

// To standard output. The table has a row for each weight, with its slots.
void PrintRun(const Run& run, bool with_table);

Json DescribeAsJson(const Run& run);

}  // namespace onnx_resume::command
