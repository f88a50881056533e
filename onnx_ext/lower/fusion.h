#pragma once

#include "onnx_ext/graph/builder.h"

namespace onnx_resume {

// Joins elementwise nodes and their sums into `Loop` nodes of kKernelDomain. A value that is cheap to compute is
// computed again by each loop that needs it, and never stored. The nodes are in order, and so is the result.
std::vector<BuiltNode> Fused(std::vector<BuiltNode> nodes, const Values& outputs);

}  // namespace onnx_resume
