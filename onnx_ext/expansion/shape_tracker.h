// Follows the integer arithmetic with which exporters compute shapes, further than ONNX's inference does.
// Gradients need every rank and every list of axes, and are cheaper the more extents are known to be equal.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "onnx_ext/graph/builder.h"

namespace onnx_resume {

class ShapeTracker {
 public:
  // A number times some extents that are known only at run time.
  struct Term {
    int64_t factor = 1;
    Ints symbols = {};  // Sorted.

    bool is_number() const { return symbols.empty(); }
    auto operator<=>(const Term&) const = default;
  };
  using Element = std::optional<Term>;  // Absent if unknown.
  using Elements = std::vector<Element>;

  explicit ShapeTracker(GraphBuilder& builder) : builder_(builder) {}

  // Takes a default-domain node that was just added, and sharpens the shape of its first output.
  // Returns that output, or a constant if all its elements are known.
  Value Follow(const Node& node, const Values& inputs, Value output);

 private:
  // Of a small integer or bool tensor of a static shape.
  std::optional<Elements> ElementsOf(Value value) const;
  std::optional<Elements> ExtentsOf(Value value) const;
  std::optional<Elements> ResultExtents(const Node& node, const Values& inputs) const;
  std::optional<Elements> SliceExtents(Elements extents, const Values& inputs) const;
  std::optional<Elements> ResultElements(const Node& node, const Values& inputs, const Shape& shape) const;
  void Sharpen(Value value, const Elements& extents);

  GraphBuilder& builder_;
  absl::flat_hash_map<int, Elements> elements_;
  std::map<Term, int64_t> symbol_of_;
  absl::flat_hash_map<int64_t, Term> term_of_;
};

}  // namespace onnx_resume
