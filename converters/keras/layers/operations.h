#pragma once

#include "converters/keras/layers/layer_call.h"

namespace onnx_resume::keras {

// Keras 2's layer around a TensorFlow function. It is built as the Keras 3 operation of the same meaning.
Flows TensorFlowOperation(LayerCall& call);

// The operation that means the same as a TensorFlow function, such as "math.reduce_mean".
LayerEntry OperationOfFunction(const std::string& function);

}  // namespace onnx_resume::keras
