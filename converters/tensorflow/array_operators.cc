// Constants, shapes, slices and reductions.
#include <algorithm>

#include "converters/graph/batch_checks.h"
#include "converters/tensorflow/operators.h"

namespace onnx_resume::tf1 {
namespace {

using C = const OperatorCall&;

constexpr int64_t kLongestList = 64;
constexpr int64_t kLargestConstant = int64_t{1} << 28;

Flows Constant(C c) {
  const auto tensor = c.node.Get<Tensor>("value");
  if (tensor.shape().empty()) return {};
  if (tensor.count() > kLargestConstant) Refuse(Unsupported("it has more than ", kLargestConstant, " elements."));
  Flow flow{c.network.builder.Constant(tensor.Cast(c.evaluator.Widened(tensor.dtype())))};
  if (flow.value.dtype() == DType::kInt64 && tensor.count() <= kLongestList) {
    const Ints numbers = tensor.ToInts();
    flow.extents = {numbers.begin(), numbers.end()};
  }
  return {flow};
}

bool AreLists(C c, size_t count, int64_t rank) {
  return std::ranges::all_of(std::span(c.inputs).first(count),
                             [&](const Flow& each) { return each.extents && each.value.rank() == rank; });
}

Dims JoinedExtents(C c, size_t count) {
  Dims all;
  for (size_t i = 0; i < count; ++i) all = Join(all, c.Extents(i));
  return all;
}

Flows Stack(C c) {
  c.node.Input(0);
  if (AreLists(c, c.inputs.size(), 0)) return {c.FromExtents(JoinedExtents(c, c.inputs.size()))};
  const int64_t axis = Axis(c.node.Int("axis"), c.x().rank() + 1);
  Values parts;
  for (const Flow& input : c.inputs) parts.push_back(Unsqueeze(input.value, {axis}));
  return {{Concat(parts, axis)}};
}

Flows Concatenate(C c) {
  c.node.Input(1);
  const size_t count = c.inputs.size() - 1;
  if (AreLists(c, count, 1)) return {c.FromExtents(JoinedExtents(c, count))};
  Values parts;
  for (size_t i = 0; i < count; ++i) parts.push_back(c.x(i));
  return {{Concat(parts, Axis(c.Integer(count), c.x().rank()))}};
}

Flows SumOfAll(C c) {
  Value sum = c.x();
  for (size_t i = 1; i < c.inputs.size(); ++i) sum = sum + c.x(i);
  return {{sum}};
}

// Each piece takes so many items of the axis.
Flows Pieces(Value x, int64_t axis, const Dims& sizes) {
  Flows pieces;
  for (Dim begin = 0; const Dim size : sizes) {
    pieces.push_back({Slice(x, axis, begin, begin + size)});
    begin = begin + size;
  }
  return pieces;
}

int64_t CountIn(C c, const char* key) {
  constexpr int64_t kMostOutputs = 10'000;
  if (c.node.Int(key) < 1 || c.node.Int(key) > kMostOutputs) Refuse(Corrupt("its '", key, "' is out of range."));
  return c.node.Int(key);
}

Flows Split(C c) {
  const int64_t axis = Axis(c.Integer(0), c.x(1).rank());
  return Pieces(c.x(1), axis, Dims(CountIn(c, "num_split"), DimOf(c.x(1), axis) / CountIn(c, "num_split")));
}

Flows Unstack(C c) {
  Flows items;
  for (int64_t i = 0; i < CountIn(c, "num"); ++i) {
    items.push_back(AreLists(c, 1, 1) && i < std::ssize(c.Extents(0))
                        ? c.FromExtents({c.Extents(0)[i]}, /*is_scalar=*/true)
                        : Flow{Take(c.x(), Axis(c.node.Int("axis"), c.x().rank()), i)});
  }
  return items;
}

Flows PartOfList(C c, int64_t begin, int64_t end, bool is_scalar) {
  const Dims all = c.Extents(0);
  const auto place = [&](int64_t at) {
    return std::clamp<int64_t>(at < 0 ? at + std::ssize(all) : at, 0, std::ssize(all));
  };
  const Dims part(all.begin() + place(begin),
                  all.begin() + std::max(place(begin), is_scalar ? place(place(begin) + 1) : place(end)));
  if (is_scalar && part.empty()) Refuse(Corrupt("its index is out of range."));
  return {c.FromExtents(part, is_scalar)};
}

Flows SliceBySize(C c) {
  const Dims begins = c.Extents(1);
  const Dims sizes = c.Extents(2);
  if (std::ssize(begins) != c.x().rank() || sizes.size() != begins.size()) Refuse(Corrupt("its bounds do not fit."));
  const auto end_of = [&](size_t axis) {
    return sizes[axis].known() && sizes[axis].number() < 0 ? Dim(INT64_MAX) : begins[axis] + sizes[axis];
  };
  if (AreLists(c, 1, 1) && AllKnown(Join(begins, sizes)))
    return PartOfList(c, begins[0].number(), end_of(0).number(), false);
  Value x = c.x();
  for (int64_t axis = 0; axis < x.rank(); ++axis) x = Slice(x, axis, begins[axis], end_of(axis));
  return {{x}};
}

Flows StridedSlice(C c) {
  const Dims begins = c.Extents(1);
  const Dims ends = c.Extents(2);
  const Ints steps = c.Integers(3);
  if (begins.size() != steps.size() || ends.size() != steps.size() || steps.size() > 32 ||
      std::ranges::count(steps, 0) > 0)
    Refuse(Corrupt("its bounds do not fit."));
  const auto is = [&](const char* mask, size_t i) { return (static_cast<uint64_t>(c.node.Int(mask)) >> i & 1) != 0; };
  const auto begin_of = [&](size_t i) { return is("begin_mask", i) ? Dim(steps[i] > 0 ? 0 : -1) : begins[i]; };
  const auto end_of = [&](size_t i) {
    return is("end_mask", i) ? Dim(steps[i] > 0 ? INT64_MAX : -INT64_MAX) : ends[i];
  };
  if (AreLists(c, 1, 1) && steps == Ints{1} && AllKnown(Join(begins, ends)) && !is("new_axis_mask", 0) &&
      !is("ellipsis_mask", 0))
    return PartOfList(c, begin_of(0).number(), end_of(0).number(), is("shrink_axis_mask", 0));
  Value x = c.x();
  int64_t axis = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (is("ellipsis_mask", i)) {
      axis = x.rank();
      for (size_t later = i + 1; later < steps.size(); ++later) axis -= !is("new_axis_mask", later);
    } else if (is("new_axis_mask", i)) {
      x = Unsqueeze(x, {axis++});
    } else if (is("shrink_axis_mask", i)) {
      x = Emit("Gather", {x, ScalarOf(c.network.builder, begins[i], DType::kInt64)}, {{"axis", Axis(axis, x.rank())}});
    } else {
      const bool is_whole = is("begin_mask", i) && is("end_mask", i) && steps[i] == 1;
      if (!is_whole) x = Slice(x, Axis(axis, x.rank()), begin_of(i), end_of(i), steps[i]);
      ++axis;
    }
  }
  return {{x}};
}

Flows Reduction(C c) {
  if (c.node.op == "Prod" && AreLists(c, 1, 1) && c.node.Int("keep_dims") == 0 && c.Integers(1).size() == 1)
    return {c.FromExtents({Product(c.Extents(0))}, /*is_scalar=*/true)};
  Ints axes = c.Integers(1);
  for (int64_t& axis : axes) axis = Axis(axis, c.x().rank());
  return {{axes.empty() ? c.x() : Reduce("Reduce" + c.node.op, c.x(), axes, c.node.Int("keep_dims") != 0)}};
}

Flows Range(C c) {
  const auto [begin, step] = std::pair(c.Integer(0), c.Integer(2));
  const Dims end = c.Extents(1);
  if (begin != 0 || step != 1 || end.size() != 1 || !end[0].known() || end[0].number() > kLongestList)
    return {{Emit("Range", {c.x(0), c.x(1), c.x(2)})}};
  const Ints numbers = AxisRange(0, std::max<int64_t>(end[0].number(), 0));
  return {c.FromExtents({numbers.begin(), numbers.end()})};
}

Flows SqueezeAxes(C c) {
  Ints axes = c.node.Get<Ints>("squeeze_dims");
  const bool takes_all = axes.empty();
  for (int64_t axis = 0; takes_all && axis < c.x().rank(); ++axis) {
    if (c.x().shape()[axis] == 1) axes.push_back(axis);
  }
  if (c.inputs[0].number) return {c.inputs[0]};
  return {{Squeeze(c.x(), axes)}};
}

Flows Padded(C c) {
  const Ints pads = c.Integers(1);
  if (std::ssize(pads) != 2 * c.x().rank()) Refuse(Corrupt("its padding does not fit."));
  std::array<Dims, 2> sides;
  for (size_t i = 0; i < pads.size(); ++i) sides.at(i % 2).emplace_back(pads[i]);
  Values inputs = {c.x(), Pack(c.network.builder, Join(sides[0], sides[1]))};
  if (c.node.op == "PadV2") inputs.push_back(c.x(2));
  if (c.node.Get<std::string>("mode") == "SYMMETRIC") Refuse(Unsupported("it pads symmetrically."));
  return {{Emit("Pad", inputs, {{"mode", c.node.op == "MirrorPad" ? "reflect" : "constant"}})}};
}

Flows Gather(C c) {
  c.node.Input(1);
  const int64_t axis = c.node.op == "GatherV2" ? Axis(c.Integer(2), c.x().rank()) : 0;
  if (c.node.Int("batch_dims") != 0) Refuse(Unsupported("it has batch_dims."));
  if (AreLists(c, 1, 1) && c.inputs[1].extents && c.x(1).rank() <= 1 && AllKnown(c.Extents(1))) {
    Dims picked;
    for (const int64_t index : c.Integers(1)) picked.push_back(c.Extents(0)[Axis(index, std::ssize(c.Extents(0)))]);
    return {c.FromExtents(picked, c.x(1).rank() == 0)};
  }
  if (c.training) RequireInRange(c.x(1), {"an id", DimOf(c.x(), axis)}, c.network, c.run);
  const auto table = std::ranges::find_if(c.network.parameters, [&](Value each) { return each.Is(c.x()); });
  if (!c.training || axis != 0 || table == c.network.parameters.end() || c.x().rank() != 2)
    return {{Emit("Gather", {c.x(), c.x(1)}, {{"axis", axis}})}};
  // Two lookups of the same ids each have their own gradient.
  std::vector<Network::Lookup>& lookups = c.network.lookups[table - c.network.parameters.begin()];
  const Value ids = lookups.empty() ? c.x(1) : c.network.builder.Distinct(c.x(1));
  return {{lookups.emplace_back(c.x(1), Emit("Gather", {c.x(), ids})).rows}};
}

// A class out of range is off everywhere.
Flows OneHot(C c) {
  const Value classes = Iota(c.network.builder, c.Integer(1));
  const Value hot = Select(Equal(Unsqueeze(c.x(), {c.x().rank()}), classes), c.x(2), c.x(3));
  return {{MoveAxis(hot, -1, c.node.Int("axis", -1))}};
}

Flows Permuted(C c) {
  const Ints order = c.Integers(1);
  if (!std::ranges::is_permutation(order, AxisRange(0, c.x().rank())))
    Refuse(Corrupt("its order of axes does not fit."));
  return {{Transpose(c.x(), order)}};
}

Flows Reshaped(C c) {
  // Shapes go through it as they are.
  if (c.x().rank() <= 1 && c.inputs[0].extents && c.Extents(1).size() == 1) return {c.FromExtents(c.Extents(0))};
  return {{ReshapeTo(c.x(), c.Extents(1))}};
}

}  // namespace

std::vector<OperatorEntry> ArrayOperators() {
  return {
      {"AddN", SumOfAll},
      {"ArgMax",
       [](C c) { return Flows{{Emit("ArgMax", {c.x()}, {{"axis", c.Integer(1)}, {"keepdims", int64_t{0}}})}}; }},
      {"BroadcastTo", [](C c) { return Flows{{ExpandTo(c.x(), c.Extents(1))}}; }},
      {"ConcatV2", Concatenate},
      {"Const", Constant},
      {"ExpandDims", [](C c) { return Flows{{Unsqueeze(c.x(), {Axis(c.Integer(1), c.x().rank() + 1)})}}; }},
      {"Fill",
       [](C c) { return Flows{c.Extents(0).empty() && c.x(1) ? c.inputs[1] : Flow{ExpandTo(c.x(1), c.Extents(0))}}; }},
      {"Gather", Gather},
      {"GatherV2", Gather},
      {"Max", Reduction},
      {"Mean", Reduction},
      {"Min", Reduction},
      {"MirrorPad", Padded},
      {"OneHot", OneHot},
      {"OnesLike", [](C c) { return Flows{{FullLike(c.x(), 1)}}; }},
      {"Pack", Stack},
      {"Pad", Padded},
      {"PadV2", Padded},
      {"Prod", Reduction},
      {"Range", Range},
      {"Rank", [](C c) { return Flows{c.FromExtents({c.x().rank()}, /*is_scalar=*/true)}; }},
      {"Reshape", Reshaped},
      {"ResourceGather", Gather},
      {"Shape", [](C c) { return Flows{c.FromExtents(DimsOf(c.x()))}; }},
      {"Size", [](C c) { return Flows{c.FromExtents({Product(DimsOf(c.x()))}, /*is_scalar=*/true)}; }},
      {"Slice", SliceBySize},
      {"Split", Split},
      {"Squeeze", SqueezeAxes},
      {"StopGradient", [](C c) { return Flows{IsFloat(c.x().dtype()) ? Flow{StopGradient(c.x())} : c.inputs[0]}; }},
      {"StridedSlice", StridedSlice},
      {"Sum", Reduction},
      {"Tile", [](C c) { return Flows{{Emit("Tile", {c.x(), c.x(1)})}}; }},
      {"Transpose", Permuted},
      {"Unpack", Unstack},
      {"ZerosLike", [](C c) { return Flows{{FullLike(c.x(), 0)}}; }},
  };
}

}  // namespace onnx_resume::tf1
