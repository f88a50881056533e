#pragma once

#include "converters/matching/weights.h"

namespace onnx_resume::torch {

// Says what weights mean, from the names and shapes that PyTorch's modules give them.
void DescribeWeights(DescribedWeights& weights);

}  // namespace onnx_resume::torch
