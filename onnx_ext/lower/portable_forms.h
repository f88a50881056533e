// Nodes in operators that more runtimes have, or have right. Each function gives nothing for one that is best as it is.
#pragma once

#include "onnx_ext/graph/ops.h"

namespace onnx_resume::portable {

Values InPortableForm(const Node& node, const Values& inputs);

// A node, with its first input of a known rank.
struct Original {
  const Node& node;
  const Values& in;
  Value x;

  GraphBuilder& builder() const { return BuilderOf(x); }
  double Float(const char* key, float fallback) const { return node.Get(key, fallback); }
  const Tensor* Constant(size_t input) const {
    return input < in.size() && in[input] ? builder().ConstantOf(in[input]) : nullptr;
  }
};
using O = const Original&;

inline Value Indicator(Value condition, Value like) { return Cast(condition, like.dtype()); }

Value UnpoolWithoutIndices(O o);
Value TransposedAsConvolution(O o);
Value WithChannelsInFours(O o);
Value ResizeByProducts(O o);
Value EinsumByProducts(O o);

}  // namespace onnx_resume::portable
