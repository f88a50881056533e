// The optimizer of a run that starts afresh, from --optimizer.
#pragma once

#include "converters/assemble/export_options.h"
#include "converters/torch/checkpoint.h"

namespace onnx_resume::torch {

// If it names one of torch's, gives the checkpoint the state that this has before its first step, and returns true.
// `decayed` and `exempt` are the weights to train, with and without weight decay.
bool AddStockOptimizer(const std::vector<size_t>& decayed, const std::vector<size_t>& exempt, ExportOptions& options,
                       Checkpoint& checkpoint);

}  // namespace onnx_resume::torch
