#pragma once

#include "converters/keras/weights.h"

namespace onnx_resume::keras {

// In Keras 2, a Sequential that begins with an adapted Normalization records an input of unknown width. This takes it
// from that layer's mean, and returns whether it has changed `model`.
bool CompleteInputShape(const std::vector<WeightBlock>& blocks, Json& model);

}  // namespace onnx_resume::keras
