// Operators that pick or place elements by an index.
#include <algorithm>

#include "converters/torch/aten/call.h"

namespace onnx_resume::torch::aten {
namespace {

Value Scatter(Value x, int64_t axis, Value indices, Value updates, const std::string& reduction) {
  return Emit("ScatterElements", {x, indices, updates}, {{"axis", axis}, {"reduction", reduction}});
}

// For each axis of x that has one, its indices. A mask stands for those of its true elements.
std::map<int64_t, Value> IndicesByAxis(C c) {
  std::map<int64_t, Value> by_axis;
  int64_t axis = 0;
  for (const Value index : c.Tensors("indices")) {
    if (!index || index.dtype() != DType::kBool) {
      if (index) c.RequireInRange(by_axis[axis] = index, {"an index", DimOf(c.x(), axis), /*counts_from_end=*/true});
      ++axis;
      continue;
    }
    const Value places = Emit("NonZero", {index});
    for (int64_t row = 0; row < index.rank(); ++row) by_axis[axis++] = Take(places, 0, row);
  }
  return by_axis;
}

Value Indexed(C c, Value x) {
  const std::map<int64_t, Value> indices = IndicesByAxis(c);
  if (indices.empty()) return x;
  const int64_t first = indices.begin()->first;
  if (indices.size() == 1) return Gather(x, first, indices.begin()->second);
  // The indexed axes become one. It stays in their place if they are neighbours, and otherwise comes first.
  const int64_t count = std::ssize(indices);
  const int64_t place = indices.rbegin()->first - first + 1 == count ? first : 0;
  Ints order = AxisRange(0, x.rank());
  std::erase_if(order, [&](int64_t axis) { return indices.contains(axis); });
  Value numbers;
  for (int64_t next = place; const auto& [axis, index] : indices) {
    order.insert(order.begin() + next++, axis);
    const Value extent = ScalarOf(c.builder, DimOf(x, axis), DType::kInt64);
    const Value from_front = Where(Less(index, 0), index + extent, index);
    numbers = numbers ? numbers * extent + from_front : from_front;
  }
  const Value moved = Transpose(x, order);
  const Dims merged = Join(DimsOf(moved, 0, place), {Product(DimsOf(moved, place, place + count))});
  return Gather(ReshapeTo(moved, Join(merged, DimsOf(moved, place + count, x.rank()))), place, numbers);
}

Value IndexPut(C c) {
  const Value x = c.PromotedX();
  const Value values = c.Promoted("values");
  const Values indices = c.Tensors("indices");
  const bool is_one_mask = indices.size() == 1 && indices[0] && indices[0].dtype() == DType::kBool;
  if (!c.Flag("accumulate") && is_one_mask && values.rank() == 0)
    return Where(Unsqueeze(indices[0], AxisRange(indices[0].rank(), x.rank())), values, x);
  return Placed(x, Indexed(c, PlacesOf(x)), values, c.Flag("accumulate") ? "add" : "none");
}

Value CheckedIndex(C c) {
  const Value index = c.Tensor("index");
  c.RequireInRange(index, {"an index", DimOf(c.x(), c.Axis())});
  return index;
}

// `reduce` is as PyTorch names it, and empty to overwrite.
Value Reduced(C c, Value indices, Value updates, const std::string& reduce) {
  static const std::map<std::string, std::pair<std::string, double>> ways = {
      {"", {"none", 0}},    {"add", {"add", 0}},      {"sum", {"add", 0}},          {"mean", {"add", 0}},
      {"prod", {"mul", 1}}, {"multiply", {"mul", 1}}, {"amax", {"max", -INFINITY}}, {"amin", {"min", INFINITY}}};
  const auto way = ways.find(reduce);
  if (way == ways.end()) Refuse(Invalid("it has no reduction '", reduce, "'."));
  const auto& [reduction, neutral] = way->second;
  const bool includes_self = c.Flag("include_self", true);
  const auto start = [&](Value x) {
    const double number = IsFloat(x.dtype()) ? neutral : std::clamp(neutral, -0x1p62, 0x1p62);
    return includes_self ? x : Scatter(x, c.Axis(), indices, FullLike(updates, number), "none");
  };
  const Value x = c.PromotedX();
  const Value result = Scatter(start(x), c.Axis(), indices, updates, reduction);
  if (reduce != "mean") return result;
  const Value counts = Scatter(start(FullLike(x, 1)), c.Axis(), indices, FullLike(updates, 1), "add");
  return IsFloat(x.dtype()) ? result / counts : (result - Mod(result, counts)) / counts;
}

Value ScatterBy(C c) {
  const Value indices = CheckedIndex(c);
  Value updates = c.Promoted(c.Has("src") ? "src" : "value");
  for (int64_t axis = 0; axis < updates.rank(); ++axis) {
    if (updates.shape()[axis] != indices.shape().at(axis)) updates = Slice(updates, axis, 0, DimOf(indices, axis));
  }
  if (updates.rank() == 0) updates = ExpandTo(updates, DimsOf(indices));
  return Reduced(c, indices, updates, c.Text("reduce", c.op() == "scatter_add" ? "add" : ""));
}

// The same, with one index for each slice.
Value ScatterSlices(C c) {
  const int64_t axis = c.Axis();
  const Value index = Flat(c.op() == "index_fill" ? c.Tensor("index") : CheckedIndex(c));
  Dims dims = DimsOf(c.x());
  dims.at(axis) = DimOf(index, 0);
  const Value updates = c.Has("value") ? ExpandTo(c.Promoted("value"), dims) : c.Promoted("source");
  return Reduced(c, ExpandTo(Unsqueeze(index, AxisRange(1, c.x().rank() - axis)), dims),
                 c.Has("alpha") ? updates * c.Promoted("alpha") : updates,
                 c.Text("reduce", c.op() == "index_add" ? "add" : ""));
}

Value MaskedScatter(C c) {
  const Value x = ExpandTo(c.PromotedX(), DimsOf(c.Tensor("mask")));
  const Value places = TruePlaces(Flat(ExpandTo(c.Tensor("mask"), DimsOf(x))));
  return Placed(x, places, Slice(Flat(c.Promoted("source")), 0, 0, DimOf(places, 0)));
}

Value MaskedSelect(C c) {
  const Value x = ExpandTo(c.x(), DimsOf(c.Tensor("mask")));
  return Gather(Flat(x), 0, TruePlaces(Flat(ExpandTo(c.Tensor("mask"), DimsOf(x)))));
}

Value Rows(C c) {
  c.Ignore({"sparse"});
  const Value ids = c.Tensor("indices");
  const Value table = c.Tensor("weight");
  c.RequireInRange(ids, {"an id", DimOf(table, 0)});
  return Gather(table, 0, ids);
}

Value Embedding(C c) {
  const Value rows = Rows(c);
  const int64_t padding = c.Int("padding_idx", -1);
  if (padding < 0) return rows;
  return Where(Unsqueeze(Equal(c.Tensor("indices"), static_cast<double>(padding)), {-1}), StopGradient(rows), rows);
}

Results EmbeddingBag(C c) {
  enum Mode : uint8_t { kSum, kMean, kMax };
  if (c.Flag("scale_grad_by_freq")) Refuse(Unsupported("scale_grad_by_freq is not supported. Turn it off."));
  const Value ids = c.Tensor("indices");
  const Value offsets = c.Tensor("offsets");
  const Dim count = DimOf(ids, 0);
  c.RequireInRange(offsets, {"an offset", count + 1});
  c.RejectIf(offsets, Not(Equal(Slice(offsets, 0, 0, 1), 0)), "has a first offset that is not 0.");
  // What is in no bag goes to a spare one.
  const Dim bags = DimOf(offsets, 0) - c.Int("include_last_offset");
  const Value starts = ScatterAdd(FullLike(offsets, 1), 0, offsets, count + 1);
  const Value bag_of = Where(Equal(ids, c.Number("padding_idx", -1)), bags.In(c.builder),
                             Slice(CumulativeSum(starts, 0), 0, 0, count) - 1);
  Value rows = Rows(c);
  if (c.Has("per_sample_weights")) rows = rows * Unsqueeze(c.Tensor("per_sample_weights"), {1});
  const Value sizes = Unsqueeze(ScatterAdd(Full(c.builder, {count}, 1), 0, bag_of, bags + 1), {1});
  Value result = ScatterAdd(rows, 0, bag_of, bags + 1);
  if (c.Int("mode") == kMean) result = result / Max(sizes, 1);
  if (c.Int("mode") == kMax) {
    const Value spread = ExpandTo(Unsqueeze(bag_of, {1}), DimsOf(rows));
    result = Where(Greater(sizes, 0), Scatter(FullLike(result, -INFINITY), 0, spread, rows, "max"), 0);
  }
  return Slice(result, 0, 0, bags);
}

Value Histogram(C c) {
  const double low = c.Number("min", 0);
  const double high = c.Number("max", 0);
  if (low == high) Refuse(Unsupported("its range comes from the data. Give `min` and `max`."));
  const double bins = c.Number("bins", 100);
  const Value x = Flat(ToFloat(c.x()));
  const Value bin = Cast(Clamp((x - low) * bins / (high - low), 0, bins - 1), DType::kInt64);
  return ScatterAdd(ToFloat(And(LessOrEqual(low, x), LessOrEqual(x, high))), 0, bin, c.Int("bins", 100));
}

Value CountsOfValues(C c) {
  const Value x = c.x();
  const Dim bins = (AsDim(Reduce("ReduceMax", x, {0})) + 1).AtLeast(c.Extent("minlength"));
  c.RequireInRange(x, {"a value", bins});
  return ScatterAdd(c.Has("weights") ? c.Promoted("weights") : FullLike(x, 1), 0, x, bins);
}

Value SortedPlaces(C c) {
  c.Ignore({"out_int32"});
  const std::string key = c.Has("boundaries") ? "boundaries" : "sorted_sequence";
  const DType dtype = c.IsFloating(key) || c.IsFloating("self") ? DType::kFloat32 : DType::kInt64;
  const Value x = Unsqueeze(c.Operand("self", dtype), {-1});
  const Value sorted = c.Operand(key, dtype);
  const Value bounds = sorted.rank() > 1 ? Unsqueeze(sorted, {-2}) : sorted;
  const bool is_right = (c.Text("side") == "right") != c.Flag("right");
  return Sum(Cast(is_right ? LessOrEqual(bounds, x) : Less(bounds, x), DType::kInt64), {-1});
}

}  // namespace

Value Placed(Value x, Value places, Value values, const std::string& reduction) {
  if (x.dtype() == DType::kBool)
    return Cast(Placed(Cast(x, DType::kInt64), places, Cast(values, DType::kInt64), reduction), DType::kBool);
  const Value flat = Flat(places);
  const Value updates = ReshapeTo(ExpandTo(values, DimsOf(places)), DimsOf(flat));
  return ReshapeTo(Scatter(Flat(x), 0, flat, updates, reduction), DimsOf(x));
}

Operators IndexingOperators() {
  return {
      {"index _unsafe_index", [](C c) { return Indexed(c, c.x()); }},
      {"index_put _unsafe_index_put", IndexPut},
      {"index_select", [](C c) { return Gather(c.x(), c.Axis(), Flat(CheckedIndex(c))); }},
      {"gather", [](C c) { return GatherElements(c.x(), c.Axis(), CheckedIndex(c)); }},
      {"scatter scatter_add scatter_reduce", ScatterBy},
      {"index_add index_copy index_fill index_reduce", ScatterSlices},
      {"masked_scatter", MaskedScatter},
      {"masked_select", MaskedSelect},
      {"nonzero", [](C c) { return Transpose(Emit("NonZero", {c.x()}), {1, 0}); }},
      {"embedding", Embedding},
      {"embedding_bag _embedding_bag", EmbeddingBag},
      {"histc", Histogram},
      {"bincount", CountsOfValues},
      {"bucketize searchsorted", SortedPlaces},
  };
}

}  // namespace onnx_resume::torch::aten
