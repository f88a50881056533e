// Gradients that are zero except where an index has picked an element, as in a cross-entropy.
#pragma once

#include "onnx_ext/graph/ops.h"

namespace onnx_resume {

// `start`, with each of `updates` added where its index along `axis` says.
Value AddElementsAt(Value start, Value indices, Value updates, int64_t axis);

// The gradient of the input of y = LogSoftmax, from that of y. Absent unless `gradient` is such picks along `axis`.
Value LogSoftmaxOfPicks(Value y, Value gradient, int64_t axis);

}  // namespace onnx_resume
