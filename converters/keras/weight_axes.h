#pragma once

#include "converters/matching/weights.h"

namespace onnx_resume::keras {

// Says what weights mean, from the names and shapes that Keras's layers give them.
void DescribeWeights(DescribedWeights& weights);

}  // namespace onnx_resume::keras
