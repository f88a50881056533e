// Operators that pick or place elements by an index.
#include <utility>

#include "onnx_ext/gradient/picks.h"
#include "onnx_ext/gradient/rules.h"

namespace onnx_resume {
namespace {

using B = const Backward&;

Value Ungather(B b) {
  const int64_t axis = Axis(b.node.Int("axis"), b.x.rank());
  const Dim picks = Product(DimsOf(b.In(1)));
  Dims dims = DimsOf(b.x);
  const Dim extent = std::exchange(dims[axis], picks);
  // One item at a known place is a slice.
  if (const Tensor* known = b.builder().ConstantOf(b.In(1)); known && known->count() == 1 && extent.known()) {
    const int64_t index = known->ToInts()[0];
    const Dim before = index < 0 ? extent + index : index;
    return Pad(ReshapeTo(b.g, dims), axis, {before}, {extent - before - 1});
  }
  return ScatterAdd(ReshapeTo(b.g, dims), axis, ReshapeTo(b.In(1), {picks}), extent);
}

Value Uncompress(B b) {
  const bool flat = !b.node.attributes.contains("axis");
  const int64_t axis = flat ? 0 : Axis(b.node.Int("axis"), b.x.rank());
  const Value kept = Squeeze(Emit("NonZero", {b.In(1)}), {0});
  return ReshapeTo(ScatterAdd(b.g, axis, kept, flat ? Product(DimsOf(b.x)) : DimOf(b.x, axis)), DimsOf(b.x));
}

Value Unscatter(B b) {
  const int64_t axis = b.node.Int("axis");
  const auto reduction = b.node.Get<std::string>("reduction", "none");
  const Value data = b.In(0);
  const Value updates = b.In(2);
  const auto pick = [&](Value from) { return Emit("GatherElements", {from, b.In(1)}, {{"axis", axis}}); };
  const auto place = [&](Value into, Value values) {
    return Emit("ScatterElements", {into, b.In(1), values}, b.node.attributes);
  };
  if (reduction == "none") return b.input == 0 ? place(b.g, FullLike(updates, 0)) : pick(b.g);
  if (reduction == "add") return b.input == 0 ? b.g : pick(b.g);
  if (reduction == "mul") {
    if (b.input == 0) return place(b.g, updates);
    // The product of the other factors, without dividing by a zero.
    const Value zeros = Cast(Equal(updates, 0), updates.dtype());
    const Value alone = Equal(pick(AddElementsAt(FullLike(data, 0), b.In(1), zeros, axis)), zeros);
    return Where(alone, pick(place(b.g * data, updates + zeros)) / (updates + zeros), 0);
  }
  // For max and min, elements that tie share the gradient.
  const Value data_wins = Cast(Equal(data, b.y), data.dtype());
  const Value update_wins = Cast(Equal(updates, pick(b.y)), data.dtype());
  const Value share = b.g / AddElementsAt(data_wins, b.In(1), update_wins, axis);
  return b.input == 0 ? data_wins * share : update_wins * pick(share);
}

}  // namespace

std::vector<GradientRule> IndexingGradients() {
  return {
      {"Compress", Uncompress},
      {"Gather", Ungather},
      {"GatherElements", [](B b) { return AddElementsAt(FullLike(b.x, 0), b.In(1), b.g, b.node.Int("axis")); }},
      {"ScatterElements", Unscatter},
      {"TopK", [](B b) { return AddElementsAt(FullLike(b.x, 0), b.node.out.at(1), b.g, b.node.Int("axis", -1)); }},
  };
}

}  // namespace onnx_resume
