#pragma once

#include "converters/keras/layers/layer_call.h"

namespace onnx_resume::keras {

// Keras 2's layer around a TensorFlow function. It is built as the Keras 3 operation of the same meaning.
Flows TensorFlowOperation(LayerCall& call);

}  // namespace onnx_resume::keras
