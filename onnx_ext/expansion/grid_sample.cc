// GridSample as a weighted sum of gathered neighbours, in any number of spatial axes.
#include "onnx_ext/expansion/expansions.h"

namespace onnx_resume {
namespace {

// A neighbour's position among the flattened pixels, and its weight.
struct Tap {
  Value position;
  Value weight;
};

// From -1..1 to pixels.
Value Coordinate(const Node& node, Value normalized, Value extent) {
  const bool corners = node.Int("align_corners") != 0;
  const Value span = corners ? extent - 1 : extent;
  const auto padding = node.Get<std::string>("padding_mode", "zeros");
  Value unit = (normalized + 1) / 2;
  if (padding == "reflection") unit = 1 - Abs(unit - 2 * Floor(unit / 2) - 1);
  const Value pixels = corners ? unit * span : unit * span - 0.5;
  return padding == "zeros" ? pixels : Clamp(pixels, 0, extent - 1);
}

std::vector<Tap> TapsAlong(const Node& node, Value normalized, Value extent) {
  const Value at = Coordinate(node, normalized, extent);
  const Value below = Floor(at);
  std::vector<Tap> taps = {{below, 1 - (at - below)}, {below + 1, at - below}};
  if (node.Get<std::string>("mode") == "nearest") taps = {{Emit("Round", {at}), FullLike(at, 1)}};
  for (auto& [position, weight] : taps) {
    const Value inside = Clamp(position, 0, extent - 1);
    weight = Where(Equal(inside, position), weight, 0);
    position = Cast(inside, DType::kInt64);
  }
  return taps;
}

}  // namespace

Values ExpandGridSample(const Node& node, const Values& inputs) {
  if (node.Get<std::string>("mode").ends_with("cubic"))
    Refuse(Unsupported("it is cubic. Use the linear or the nearest mode."));
  const Value x = inputs.at(0);
  GraphBuilder& builder = BuilderOf(x);
  const int64_t rank = x.rank() - 2;
  const Dims points = DimsOf(inputs.at(1), 1, rank + 1);
  const Value grid = ReshapeTo(inputs[1], {DimOf(x, 0), 1, Product(points), rank});
  std::vector<Tap> taps = {{builder.Constant(0, DType::kInt64), builder.Constant(1, x.dtype())}};
  for (int64_t axis = 0; axis < rank; ++axis) {
    const Dim extent = DimOf(x, 2 + axis);
    std::vector<Tap> combined;
    // The grid lists the last axis first.
    for (const Tap& along : TapsAlong(node, Take(grid, -1, rank - 1 - axis), ScalarOf(builder, extent, x.dtype()))) {
      for (const Tap& tap : taps)
        combined.push_back(
            {tap.position * ScalarOf(builder, extent, DType::kInt64) + along.position, tap.weight * along.weight});
    }
    taps = std::move(combined);
  }
  const Value pixels = ReshapeTo(x, Join(DimsOf(x, 0, 2), {Product(DimsOf(x, 2, x.rank()))}));
  Values terms;
  for (const auto& [position, weight] : taps) {
    terms.push_back(
        Emit("GatherElements", {pixels, ExpandTo(position, Join(DimsOf(x, 0, 2), {Product(points)}))}, {{"axis", 2}}) *
        weight);
  }
  return {ReshapeTo(Emit("Sum", terms), Join(DimsOf(x, 0, 2), points))};
}

}  // namespace onnx_resume
