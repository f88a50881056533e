// What TensorFlow's kernels compute, for Keras's layers and for TensorFlow 1 graphs. Images have their channels first.
#pragma once

#include "onnx_ext/graph/window.h"

namespace onnx_resume {

// From [size..., a, b] to [b, a, size...].
Value KernelOutputsFirst(Value kernel);

// `kernel` is [size..., channels, multiplier].
Value ConvolveDepthwise(Value x, Value kernel, Window window);

// The padding counts in neither the maximum nor the average.
Value PoolWithoutPadding(Value x, const Window& window, bool average);

// Its gradient is softmax - labels, even where the labels do not sum to 1.
Value FusedCrossEntropy(Value logits, Value labels, int64_t axis);

}  // namespace onnx_resume
