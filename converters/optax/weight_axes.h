#pragma once

#include "converters/matching/weights.h"

namespace onnx_resume::optax {

// Says what the leaves of a tree mean, from the names and shapes that Flax, Haiku and Equinox give them.
void DescribeWeights(DescribedWeights& weights);

}  // namespace onnx_resume::optax
