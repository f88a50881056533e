// Writes nodes into a graph as fused loops, also those in the body of a Scan.
#pragma once

#include "onnx_ext/graph/builder.h"

namespace onnx_resume {

// A gradient marker as the Identity that it computes, and any other node as it is.
BuiltNode WithoutMarker(const BuiltNode& node);

// The nodes must be in order and without markers. They replace those of the graph.
void WriteFused(GraphBuilder& builder, std::vector<BuiltNode> nodes, const Values& outputs, Graph& graph);

}  // namespace onnx_resume
