// Operators that move, cut or repeat elements.
#include <algorithm>

#include "converters/torch/aten/call.h"

namespace onnx_resume::torch::aten {

Values SplitInto(Value x, int64_t axis, const Dims& sizes) {
  GraphBuilder& builder = BuilderOf(x);
  return builder.Add({.op = "Split", .outputs = Strings(sizes.size()), .attributes = {{"axis", axis}}},
                     {x, Pack(builder, sizes)});
}

namespace {

// Later readers of the graph learn most from numbers.
Value Reshaped(C c, Dims dims) {
  for (int64_t axis = 0; axis < std::min(std::ssize(dims), c.result_rank()); ++axis) {
    if (const int64_t known = c.ResultExtent(axis); known >= 0) dims[axis] = known;
  }
  const bool has_zero = std::ranges::any_of(dims, [](const Dim& dim) { return dim.known() && dim.number() == 0; });
  return has_zero ? Full(c.builder, dims, 0, c.x().dtype()) : ReshapeTo(c.x(), dims);
}

Dims Replaced(Value x, int64_t begin, int64_t end, const Dims& others) {
  return Join(Join(DimsOf(x, 0, begin), others), DimsOf(x, end, x.rank()));
}

Value Flatten(C c) {
  const int64_t begin = c.Axis("start_dim");
  const int64_t end = std::min(c.Axis("end_dim", -1) + 1, c.x().rank());
  return Reshaped(c, Replaced(c.x(), begin, end, {Product(DimsOf(c.x(), begin, end))}));
}

// An extent that varies is taken not to be 1.
Value Squeezed(C c) {
  const Value x = c.x();
  Ints axes = c.Has("dim") ? c.IntList("dim") : AxisRange(0, x.rank());
  std::erase_if(axes, [&](int64_t axis) { return x.rank() == 0 || x.shape()[Axis(axis, x.rank())] != 1; });
  return Squeeze(x, axes);
}

Value Swapped(Value x, int64_t first, int64_t second) {
  Ints order = AxisRange(0, x.rank());
  if (x.rank() > 1) std::swap(order[Axis(first, x.rank())], order[Axis(second, x.rank())]);
  return Transpose(x, order);
}

Value Permuted(C c) {
  const int64_t rank = c.x().rank();
  Ints order = c.IntList("dims");
  for (int64_t& axis : order) axis = Axis(axis, rank);
  for (int64_t axis = rank; !c.Has("dims") && axis-- > 0;) order.push_back(axis);
  return Transpose(c.x(), order);
}

Value Expanded(C c) {
  c.Ignore({"implicit"});
  Dims dims = c.Has("other") ? DimsOf(c.Tensor("other")) : c.Extents("size");
  for (Dim& dim : dims) dim = dim.known() && dim.number() < 0 ? Dim(1) : dim;
  return ExpandTo(c.x(), dims);
}

Value Joined(C c) {
  Values parts = c.Tensors("tensors");
  const int64_t axis = Axis(c.Int("dim"), c.result_rank());
  // An empty vector may stand beside tensors of any rank.
  if (c.op() != "stack" && c.result_rank() > 1) std::erase_if(parts, [](Value part) { return part.rank() == 1; });
  const bool are_bools = std::ranges::all_of(parts, [](Value part) { return part.dtype() == DType::kBool; });
  for (Value& part : parts) part = Unsqueeze(are_bools ? part : Cast(part, c.dtype()), Ints(c.op() == "stack", axis));
  return Concat(parts, axis);
}

Values Split(C c) {
  const int64_t axis = c.Axis();
  const Dim extent = DimOf(c.x(), axis);
  const auto count = static_cast<int64_t>(c.output_count());
  Dims sizes = c.Extents(c.Has("split_sizes") ? "split_sizes" : "split_size");
  if (c.Has("chunks")) sizes = {(extent + c.Int("chunks") - 1) / c.Int("chunks")};
  if (sizes.size() == 1) sizes = Join(Dims(count - 1, sizes[0]), {extent - sizes[0] * (count - 1)});
  return SplitInto(c.x(), axis, sizes);
}

Values Unbind(C c) {
  Values parts = SplitInto(c.x(), c.Axis(), Dims(c.output_count(), 1));
  for (Value& part : parts) part = Squeeze(part, {c.Axis()});
  return parts;
}

Value Sliced(C c, Value x) {
  const int64_t axis = c.Axis();
  const Dim begin = c.Extent("start");
  const Dim end = c.Extent("end", INT64_MAX);
  const bool is_whole = begin.known() && begin.number() == 0 && end.known() && end.number() == INT64_MAX;
  return is_whole && c.Int("step", 1) == 1 ? x : Slice(x, axis, begin, end, c.Int("step", 1));
}

Value Selected(C c, Value x) { return Gather(x, c.Axis(), c.Operand("index", DType::kInt64)); }

Value Narrow(C c) {
  Dim start = c.Extent("start");
  if (start.known() && start.number() < 0) start = start + DimOf(c.x(), c.Axis());
  return Slice(c.x(), c.Axis(), start, start + c.Extent("length"));
}

Value Diagonal(C c, Value x) {
  const int64_t first = c.Axis("dim1");
  const int64_t second = c.Axis("dim2", 1);
  const int64_t offset = c.Int("offset");
  const Dim rows = DimOf(x, first) - std::max<int64_t>(-offset, 0);
  const Dim width = DimOf(x, second);
  const Dim count = (rows - (rows - width + std::max<int64_t>(offset, 0)).AtLeast(0)).AtLeast(0);
  const Value moved = MoveAxis(MoveAxis(x, first, -1), second - (second > first), -1);
  const Value flat = ReshapeTo(moved, Replaced(moved, x.rank() - 2, x.rank(), {DimOf(x, first) * width}));
  const Dim start = offset >= 0 ? Dim(offset) : width * -offset;
  return Gather(flat, -1, Iota(c.builder, count) * (width + 1).In(c.builder) + start.In(c.builder));
}

Value Unfold(C c) {
  const int64_t axis = c.Axis("dimension");
  const Value starts = Iota(c.builder, (DimOf(c.x(), axis) - c.Int("size")) / c.Int("step") + 1) * c.Number("step", 1);
  return MoveAxis(Gather(c.x(), axis, Unsqueeze(starts, {1}) + Iota(c.builder, c.Int("size"))), axis + 1, -1);
}

// Writes `src` where that view of the first argument lies.
template <Value (*kView)(C, Value)>
Value IntoView(C c) {
  return Placed(c.PromotedX(), kView(c, PlacesOf(c.x())), c.Promoted("src"));
}

Value Flip(C c) {
  Value x = c.x();
  for (const int64_t axis : c.IntList("dims")) x = Reverse(x, axis);
  return x;
}

Value Roll(C c) {
  const Dims shifts = c.Extents("shifts");
  const Ints axes = c.IntList("dims");
  Value x = axes.empty() ? Flat(c.x()) : c.x();
  for (size_t i = 0; i < shifts.size(); ++i) {
    const int64_t axis = axes.empty() ? 0 : Axis(axes.at(i), x.rank());
    const Dim extent = DimOf(x, axis);
    const Dim moved = extent.known() && shifts[i].known() && extent.number() > 0
                          ? Dim((shifts[i].number() % extent.number() + extent.number()) % extent.number())
                          : Dim(Mod(shifts[i].In(c.builder), extent.In(c.builder)));
    const Values parts = SplitInto(x, axis, {extent - moved, moved});
    x = ReshapeTo(Concat({parts[1], parts[0]}, axis), DimsOf(x));
  }
  return axes.empty() ? ReshapeTo(x, DimsOf(c.x())) : x;
}

Value Repeat(C c) {
  const Dims times = c.Extents(c.op() == "tile" ? "dims" : "repeats");
  const Value x = Unsqueeze(c.x(), AxisRange(0, c.result_rank() - c.x().rank()));
  return Emit("Tile", {x, Pack(c.builder, Join(Dims(x.rank() - times.size(), 1), times))});
}

Value RepeatInterleave(C c) {
  c.Ignore({"output_size"});
  const Value repeats = c.Tensor("repeats");
  const Value x = !c.Has("self") ? PlacesOf(repeats) : c.Has("dim") ? c.x() : Flat(c.x());
  const int64_t axis = Axis(c.Int("dim"), x.rank());
  if (c.IsNumber("repeats") || repeats.rank() == 0) return RepeatEach(x, axis, c.Extent("repeats"));
  // An item's number is that of the items which have ended by then.
  const Value counts = ExpandTo(repeats, {DimOf(x, axis)});
  const Dim total = AsDim(Sum(counts));
  const Value endings = ScatterAdd(FullLike(counts, 1), 0, CumulativeSum(counts, 0), total + 1);
  return Gather(x, axis, Slice(CumulativeSum(endings, 0), 0, 0, total));
}

Value Triangle(C c) {
  return Emit("Trilu", {c.PromotedX(), c.Operand("diagonal", DType::kInt64, 0)},
              {{"upper", int64_t{c.op() == "triu"}}});
}

Value Padded(C c) {
  const Dims amounts = c.Extents(c.Has("pad") ? "pad" : "padding");
  Dims before;
  Dims after;
  for (size_t end = amounts.size(); end >= 2; end -= 2) {
    before.push_back(amounts[end - 2]);
    after.push_back(amounts[end - 1]);
  }
  Value x = c.PromotedX();
  const int64_t first = x.rank() - std::ssize(before);
  const std::string mode = c.Text("mode", c.op().starts_with("re") ? c.op() : "constant");
  const double fill =
      c.builder
          .ConstantOf(c.IsNumber("value") ? c.Promoted("value") : c.builder.Constant(c.Number("value", 0), c.dtype()))
          ->Item();
  if (mode == "constant") return Pad(x, first, before, after, fill);
  for (int64_t i = 0; i < std::ssize(before); ++i) {
    const Dim extent = DimOf(x, first + i);
    const Value last = (extent - 1).In(c.builder);
    const Value at = Iota(c.builder, extent + before[i] + after[i]) - before[i].In(c.builder);
    x = Gather(x, first + i,
               mode == "circular"         ? Mod(at, last + 1)
               : mode.starts_with("refl") ? last - Abs(last - Abs(at))
                                          : Clamp(at, 0, last));
  }
  return x;
}

Value Shuffled(C c) {
  const Value x = c.x();
  const bool enlarges = c.op() == "pixel_shuffle";
  const int64_t block = c.Int(enlarges ? "upscale_factor" : "downscale_factor");
  const Dim images = Product(DimsOf(x, 0, x.rank() - 3));
  const Dims own = DimsOf(x, x.rank() - 3, x.rank());
  const Dims result = enlarges ? Dims{own[0] / (block * block), own[1] * block, own[2] * block}
                               : Dims{own[0] * (block * block), own[1] / block, own[2] / block};
  const Value moved =
      enlarges ? Transpose(ReshapeTo(x, {images * result[0], block, block, own[1], own[2]}), {0, 3, 1, 4, 2})
               : Transpose(ReshapeTo(x, {images * own[0], result[1], block, result[2], block}), {0, 2, 4, 1, 3});
  return ReshapeTo(moved, Replaced(x, x.rank() - 3, x.rank(), result));
}

// PyTorch's decompositions broadcast with this.
Value BroadcastInAxes(C c) {
  Ints added = AxisRange(0, c.result_rank());
  for (const int64_t kept : c.IntList("broadcast_dimensions")) std::erase(added, kept);
  return ExpandTo(Unsqueeze(c.x(), added), c.Extents("shape"));
}

}  // namespace

Operators LayoutOperators() {
  constexpr Sharing kView = Sharing::kAlways;
  constexpr Sharing kReshaped = Sharing::kReshaped;
  return {
      {"view _unsafe_view", [](C c) { return Reshaped(c, c.Extents("size")); }, kReshaped},
      {"reshape", [](C c) { return Reshaped(c, c.Extents("shape")); }, kReshaped},
      {"view_as reshape_as", [](C c) { return Reshaped(c, DimsOf(c.Tensor("other"))); }, kReshaped},
      {"flatten", Flatten, kReshaped},
      {"unflatten", [](C c) { return Reshaped(c, Replaced(c.x(), c.Axis(), c.Axis() + 1, c.Extents("sizes"))); },
       kReshaped},
      {"squeeze", Squeezed, kView},
      {"unsqueeze", [](C c) { return Unsqueeze(c.x(), {Axis(c.Int("dim"), c.x().rank() + 1)}); }, kView},
      {"transpose", [](C c) { return Swapped(c.x(), c.Int("dim0"), c.Int("dim1")); }, kView},
      {"t mT mH matrix_H", [](C c) { return Swapped(c.x(), -2, -1); }, kView},
      {"permute numpy_T", Permuted, kView},
      {"expand expand_as broadcast_to", Expanded, kView},
      {"prims.broadcast_in_dim", BroadcastInAxes, kView},
      {"split split_with_sizes unsafe_split chunk unsafe_chunk", Split, kView},
      {"unbind", Unbind, kView},
      {"slice", [](C c) { return Sliced(c, c.x()); }, kView},
      {"select", [](C c) { return Selected(c, c.x()); }, kView},
      {"diagonal", [](C c) { return Diagonal(c, c.x()); }, kView},
      {"narrow", Narrow, kView},
      {"unfold", Unfold, kView},
      {"slice_scatter", IntoView<Sliced>},
      {"select_scatter", IntoView<Selected>},
      {"diagonal_scatter", IntoView<Diagonal>},
      {"cat concat concatenate stack", Joined},
      {"flip", Flip},
      {"roll", Roll},
      {"repeat tile", Repeat},
      {"repeat_interleave", RepeatInterleave},
      {"tril triu", Triangle},
      {"pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
       "replication_pad3d",
       Padded},
      {"pixel_shuffle pixel_unshuffle", Shuffled},
  };
}

}  // namespace onnx_resume::torch::aten
