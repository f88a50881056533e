#pragma once

#include "onnx_ext/graph/builder.h"

namespace onnx_resume {

// A node of a host's function in the few operators that the kernel and every framework execute, if its shapes are
// known. A reduction is also respelled for the builder's opset, which need not be the function's. Otherwise nothing.
Values InPlainForm(const Node& node, const Values& inputs);

}  // namespace onnx_resume
