// Nodes that ONNX Runtime lacks or computes wrongly, or whose shape ONNX infers wrongly. They are always written in
// another way, so that the served model, its step and its module in PyTorch agree with the specification.
#pragma once

#include "onnx_ext/graph/ops.h"

namespace onnx_resume {

// The node's outputs, or nothing if it can stay as it is.
Values Corrected(const Node& node, const Values& inputs);

// The same window with plain pads, if its input has a known size and its auto_pad or ceil_mode would be misread.
Node WithPlainPads(Node node, Value x);

}  // namespace onnx_resume
