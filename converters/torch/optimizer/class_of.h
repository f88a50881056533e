// Which class wrote an optimizer's state: by that state, by what the checkpoint calls it, or by the user's word.
#pragma once

#include "converters/torch/checkpoint.h"
#include "converters/torch/optimizer/classes.h"

namespace onnx_resume::torch {

const OptimizerClass& ClassOf(const StoredOptimizer& stored, const Checkpoint& checkpoint, const ExportOptions& options,
                              Run& run);

}  // namespace onnx_resume::torch
