#pragma once

#include "converters/torch/checkpoint.h"

namespace onnx_resume::torch {

// Moving a state dict to the CPU, or saving it in pieces, makes a tied weight into equal copies.
void TieEqualCopies(Checkpoint& checkpoint);

}  // namespace onnx_resume::torch
