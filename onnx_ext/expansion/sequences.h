// Exporters write split, chunk and stack with sequences of tensors. This turns those into plain tensor operators.
#pragma once

#include <functional>
#include <optional>

#include "onnx_ext/graph/builder.h"

namespace onnx_resume {

class Sequences {
 public:
  explicit Sequences(GraphBuilder& builder) : builder_(builder) {}

  // The node's output; or nothing if it is no sequence operator, or one whose arguments come only at run time.
  Value Resolve(const Node& node, const Values& inputs);

 private:
  struct Items {
    std::function<Value(int64_t)> at;
    std::optional<int64_t> length;

    static Items Of(const Values& values);
    Values All() const;
  };

  std::optional<Items> Split(const Node& node, const Values& inputs) const;
  // The node stays in the builder as a handle, and is written only if some use of it cannot be resolved.
  Value Remember(const Node& node, const Values& inputs, const std::optional<Items>& items);

  GraphBuilder& builder_;
  absl::flat_hash_map<int, Items> known_;
};

}  // namespace onnx_resume
