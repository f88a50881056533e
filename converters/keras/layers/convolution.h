#pragma once

#include "converters/keras/layers/layer_call.h"

namespace onnx_resume::keras {

// Images with their channels last, and a kernel as Keras stores it. The strides, padding and dilation are the layer's,
// unless it `keeps_size`.
Value ConvolveChannelsLast(LayerCall& call, Value images, Value kernel, bool keeps_size);

}  // namespace onnx_resume::keras
