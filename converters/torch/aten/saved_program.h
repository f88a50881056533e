// The .pt2 files of torch.export.save.
#pragma once

#include "converters/torch/aten/program.h"

namespace onnx_resume::torch {

// Only its JSON and its raw tensors are read, and none of its pickles.
AtenProgram ReadSavedProgram(const Bytes& bytes);

}  // namespace onnx_resume::torch
