#pragma once

#include "converters/config/config.h"
#include "optimizers/run.h"

namespace onnx_resume::torch {

// Those changes of onnx_resume_run_revise that are in PyTorch's terms: groups, schedulers and the scaler.
void ReviseOptimizers(Config& changes, Run& run);

}  // namespace onnx_resume::torch
