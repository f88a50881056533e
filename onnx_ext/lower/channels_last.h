#pragma once

#include "onnx_ext/graph/builder.h"

namespace onnx_resume {

// The kernels for windows take and give tensors whose channels are the last axis. This carries that layout through the
// nodes between them, so that an image is transposed only where some other node needs it.
class ChannelsLast {
 public:
  explicit ChannelsLast(GraphBuilder& builder) : builder_(builder) {}

  // Gives the node's result a shortcut, if it can have one. Nodes must come in order.
  void Visit(const BuiltNode& node);

 private:
  Value Rewritten(const BuiltNode& node);
  Value OfWindow(const BuiltNode& node);
  Value OfTransposedConvolution(const BuiltNode& node);
  Value OfReduction(const BuiltNode& node, Value x);
  Value OfShape(const BuiltNode& node, Value x);
  Value Elementwise(const BuiltNode& node);
  Value OperandInTwin(Value value, int64_t rank);

  // The value in the other layout, if it has been made there.
  Value TwinOf(Value value) const;
  Value ToLast(Value value, int64_t rank);
  Value ToFirst(Value twin, Value original);

  GraphBuilder& builder_;
  absl::flat_hash_map<int, Value> twins_;
  absl::flat_hash_map<int, int> broadcasts_;  // Values that only Expands and scalars lead to, and by how many nodes.
};

}  // namespace onnx_resume
