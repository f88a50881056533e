#include "converters/matching/pieces.h"

#include <algorithm>

#include "onnx_ext/graph/ops.h"

namespace onnx_resume {
namespace {

// What no layout changes: the number of outputs, that of inputs unless it is a vector, and the spatial extents.
Shape Sizes(const Shape& shape, const Axes& axes) {
  Shape sizes(axes.find_first_not_of('o') == Axes::npos ? 1 : 2, 1);
  for (size_t i = 0; i < axes.size(); ++i) {
    if (axes[i] == 's') sizes.push_back(1);
    sizes[axes[i] == 's' ? sizes.size() - 1 : axes[i] == 'i'] *= shape[i];
  }
  return sizes;
}

Pieces Cut(const DescribedWeights& weights, bool split) {
  Pieces pieces;
  for (size_t index = 0; const DescribedWeight& weight : weights) {
    const Piece whole{weight, index++, weight.usual.readings.at(0)};
    const int64_t count = std::ssize(weight.parts);
    const bool is_cut =
        split && count > 1 && !weight.shape.empty() && (weight.sums_parts || weight.shape[0] % count == 0);
    if (!is_cut) pieces.push_back(whole);
    for (int64_t i = 0; is_cut && i < count; ++i) {
      Piece& piece = pieces.emplace_back(whole);
      piece.parts = {weight.parts[i]};
      piece.is_implied = weight.sums_parts && i > 0;
      if (weight.sums_parts) continue;
      piece.shape[0] /= count;
      Shape stacked = piece.shape;
      stacked.insert(stacked.begin(), count);
      piece.cut.Reshape(weight.shape, stacked);
      piece.cut.Add({"row", i}, {"place", i, count});
    }
  }
  // So that a mapping can name one part: "attention.query".
  for (Piece& piece : pieces) {
    if (piece.parts.size() == 1) piece.layer_names.push_back(piece.layer_names.back() + "." + piece.parts[0]);
  }
  return pieces;
}

Pieces ChooseReadings(Pieces pieces, const Pieces& others) {
  std::set<std::pair<Role, Shape>> shapes;
  std::set<std::pair<Role, Shape>> sizes;
  for (const Piece& other : others) {
    shapes.emplace(other.role, other.shape);
    if (!other.axes.empty()) sizes.emplace(other.role, Sizes(other.shape, other.axes));
  }
  for (Piece& piece : pieces) {
    const auto found = std::ranges::find_if(piece.usual.readings, [&](const Axes& axes) {
      return axes.empty() ? shapes.contains({piece.role, piece.shape})
                          : sizes.contains({piece.role, Sizes(piece.shape, axes)});
    });
    if (found != piece.usual.readings.end()) piece.axes = *found;
  }
  return pieces;
}

void MoveChannels(const Piece& source, const Axes& axes, const Shape& feature_map, Route& route) {
  const size_t inputs = axes.find('i');
  if (inputs == Axes::npos || source.shape[inputs] != ElementCount(feature_map)) return;
  const auto at = static_cast<int64_t>(inputs);
  Shape factors = source.shape;
  factors.insert(factors.erase(factors.begin() + at), feature_map.begin(), feature_map.end());
  Ints order = AxisRange(0, std::ssize(factors));
  const auto map = std::span(order).subspan(inputs, feature_map.size());
  std::ranges::rotate(map, source.usual.channels_first ? map.begin() + 1 : map.end() - 1);
  route.Rearrange(source.shape, factors, order, source.shape);
}

}  // namespace

std::pair<Pieces, Pieces> PiecesOf(const DescribedWeights& a, const DescribedWeights& b, bool split) {
  const Pieces first = Cut(a, split);
  const Pieces second = Cut(b, split);
  return {ChooseReadings(first, second), ChooseReadings(second, first)};
}

bool Fits(const Piece& a, const Piece& b) {
  if (a.parts != b.parts && (a.is_implied || b.is_implied || (!a.parts.empty() && !b.parts.empty()))) return false;
  if (a.axes.empty() || b.axes.empty() || a.axes == b.axes) return a.shape == b.shape;
  return Sizes(a.shape, a.axes) == Sizes(b.shape, b.axes);
}

Route RouteBetween(const Piece& source, const Piece& target, const Shape& feature_map) {
  const Axes& from = source.axes.empty() ? target.axes : source.axes;
  const Axes& to = target.axes.empty() ? from : target.axes;
  Route route = source.cut;
  if (!feature_map.empty()) MoveChannels(source, from, feature_map, route);
  if (const size_t outputs = from.rfind('o'); outputs != Axes::npos && !source.gates.empty() && !target.gates.empty())
    route.ReorderBlocks(outputs, source.shape[outputs], source.gates, target.gates);
  route.Rearrange(source.shape, source.shape, OrderBetween(from, to), target.shape);
  route.AppendReversed(target.cut);
  return route;
}

}  // namespace onnx_resume
