// XLA's gather and scatter. Each index vector gives the start of a window in the operand.
#include <algorithm>

#include "converters/jaxpr/equation.h"

namespace onnx_resume::jaxpr {
namespace {

// In the words of gather, whose result has the shape of scatter's updates.
struct Addressing {
  Ints window_axes;     // Of that result. Its others are those of the indices.
  Ints dropped;         // Axes of the operand whose window is one element, and not in the result.
  Ints indexed;         // The operand's axis for each number in an index vector.
  Ints paired;          // Axes of the operand that go along with...
  Ints paired_indices;  // ...these of the indices.
  Dims sizes = {};      // Of the window, for each axis of the operand.
  std::vector<bool> is_whole = {};
};

// The operand seen as rows: its `addressed` axes are one, and its `rest` are taken whole.
struct Rows {
  Ints addressed;
  Ints rest;
  Ints stepped;   // Those of `addressed` with a window.
  Value numbers;  // Of the rows. It has the axes of the indices, and then one for each of `stepped`.
  Value in_range;
  // For each axis of `numbers` and then each of `rest`, its place in the result.
  Ints places;
};

Value Component(Value indices, int64_t which) {
  return indices.shape().back() == 1 ? Squeeze(indices, {indices.rank() - 1}) : Take(indices, -1, which);
}

Rows RowsOf(Value operand, Value indices, const Addressing& a) {
  GraphBuilder& builder = BuilderOf(operand);
  const int64_t leading = indices.rank() - 1;
  const Ints windowed = AxesExcept(operand.rank(), a.dropped, a.paired);
  Rows rows;
  for (int64_t axis = 0; axis < operand.rank(); ++axis) {
    const bool has_window = std::ranges::count(windowed, axis) > 0;
    (has_window && a.is_whole[axis] ? rows.rest : rows.addressed).push_back(axis);
    if (has_window && !a.is_whole[axis]) rows.stepped.push_back(axis);
  }
  const int64_t rank = leading + std::ssize(rows.stepped);
  std::map<int64_t, Value> starts;
  rows.in_range = builder.Constant(1, DType::kBool);
  for (int64_t i = 0; i < std::ssize(a.indexed); ++i) {
    const Value given = Unsqueeze(Component(indices, i), AxisRange(leading, rank));
    const Value last = ScalarOf(builder, DimOf(operand, a.indexed[i]) - a.sizes[a.indexed[i]], DType::kInt64);
    rows.in_range = And(rows.in_range, Equal(given, starts[a.indexed[i]] = Clamp(given, 0, last)));
  }
  for (size_t i = 0; i < a.paired.size(); ++i)
    starts[a.paired[i]] = Along(Iota(builder, DimOf(operand, a.paired[i])), a.paired_indices[i], rank);
  for (int64_t place = leading; const int64_t axis : rows.stepped) {
    const Value steps = Along(Iota(builder, a.sizes[axis]), place++, rank);
    starts[axis] = starts.contains(axis) ? starts[axis] + steps : steps;
  }
  for (const int64_t axis : rows.addressed) {
    const Value start = starts.contains(axis) ? starts[axis] : builder.Constant(0, DType::kInt64);
    rows.numbers = rows.numbers ? rows.numbers * ScalarOf(builder, DimOf(operand, axis), DType::kInt64) + start : start;
  }
  if (rows.addressed.size() != 1 || rows.numbers.rank() != rank) {
    Dims dims = DimsOf(indices, 0, leading);
    for (const int64_t axis : rows.stepped) dims.push_back(a.sizes[axis]);
    rows.numbers = ExpandTo(rows.numbers ? rows.numbers : builder.Constant(0, DType::kInt64), dims);
  }
  rows.places = AxesExcept(leading + std::ssize(windowed), a.window_axes);
  for (const int64_t axis : Joined(rows.stepped, rows.rest))
    rows.places.push_back(a.window_axes.at(std::ranges::find(windowed, axis) - windowed.begin()));
  return rows;
}

Value AsRows(Value operand, const Rows& rows) {
  const Value moved = Transpose(operand, Joined(rows.addressed, rows.rest));
  if (rows.addressed.size() == 1) return moved;
  return ReshapeTo(moved, Join({Product(DimsAt(operand, rows.addressed))}, DimsAt(operand, rows.rest)));
}

Addressing AddressingOf(E e) {
  const Json& numbers = e.Param("dimension_numbers");
  return {numbers.at(0), numbers.at(1), numbers.at(2), numbers.at(3), numbers.at(4)};
}

// As take_along_axis has it. Nothing for any other gather.
Value PickedAlongAxis(Value operand, Value indices, const Addressing& a) {
  const int64_t rank = operand.rank();
  if (a.indexed.size() != 1 || a.paired.empty() || !a.window_axes.empty() || indices.rank() != rank + 1 ||
      a.paired != AxesExcept(rank, a.indexed) || a.paired_indices != a.paired)
    return {};
  const Value last = ScalarOf(BuilderOf(operand), DimOf(operand, a.indexed[0]) - 1, DType::kInt64);
  return Emit("GatherElements", {operand, Clamp(Component(indices, 0), 0, last)}, {{"axis", a.indexed[0]}});
}

// On TensorFlow, Keras updates a table by the rows that were looked up.
Value PickedRows(Pass& pass, Value table, Value numbers) {
  if (!pass.training || !pass.weights.contains(table.id()) || table.rank() != 2)
    return Emit("Gather", {table, numbers});
  std::vector<Network::Lookup>& lookups = pass.training->lookups[pass.weights[table.id()]];
  const Value rows = Emit("Gather", {table, lookups.empty() ? numbers : pass.builder.Distinct(numbers)});
  if (pass.builder.node(pass.builder.ProducerOf(rows)).depth == 0) lookups.emplace_back(numbers, rows);
  return rows;
}

Value Gathered(E e) {
  Addressing a = AddressingOf(e);
  a.sizes = e.Extents("slice_sizes");
  for (size_t axis = 0; axis < a.sizes.size(); ++axis)
    a.is_whole.push_back(e.Param("slice_sizes")[axis] == e.Param("operand_shape").at(axis));
  const Rows rows = RowsOf(e.x, e.in[1], a);
  Value picked = PickedAlongAxis(e.x, e.in[1], a);
  // One index along a later axis, as in x[:, 0], needs no transposition.
  if (!picked && rows.numbers.rank() == 0 && rows.addressed.size() == 1 && rows.addressed[0] > 0)
    picked = Emit("Gather", {e.x, rows.numbers}, {{"axis", rows.addressed[0]}});
  if (!picked) picked = PickedRows(e.pass, AsRows(e.x, rows), rows.numbers);
  const bool fills = e.Param("mode") == "FILL_OR_DROP";
  // Out of range, an index that was promised to be in it is clamped, but gets no gradient.
  const bool cuts = e.Param("mode") == "PROMISE_IN_BOUNDS" && IsFloat(e.dtype()) && !e.pass.gradients.empty();
  if ((fills || cuts) && e.Param("is_in_range") != true) {
    const Json& fill = e.Param("fill_value");
    const double number = fill.is_null() ? NAN : fill.is_boolean() ? fill.get<bool>() : fill.get<double>();
    picked = Select(Unsqueeze(rows.in_range, AxisRange(rows.in_range.rank(), picked.rank())), picked,
                    fills ? e.builder.Constant(number, e.dtype()) : StopGradient(picked));
  }
  return Transpose(picked, Inverse(rows.places));
}

Value Scattered(E e) {
  if (e.dtype() == DType::kBool) {
    const Equation in_numbers{e.pass, e.node, {ToFloat(e.x), e.in[1], ToFloat(e.in[2])}};
    if (e.x.dtype() == DType::kBool) return Scattered(in_numbers);
  }
  Addressing a = AddressingOf(e);
  const Ints windowed = AxesExcept(e.x.rank(), a.dropped, a.paired);
  a.sizes.assign(e.x.rank(), 1);
  a.is_whole.assign(e.x.rank(), false);
  for (size_t i = 0; i < windowed.size(); ++i) {
    a.sizes[windowed[i]] = DimOf(e.in[2], a.window_axes.at(i));
    a.is_whole[windowed[i]] = e.Param("updates_shape").at(a.window_axes[i]) == e.Param("operand_shape").at(windowed[i]);
  }
  const Rows rows = RowsOf(e.x, e.in[1], a);
  const Dim count = Product(DimsAt(e.x, rows.addressed));
  // What is out of range goes to a spare row.
  const bool drops = e.Param("mode") != "CLIP" && e.Param("is_in_range") != true;
  const Value numbers =
      drops ? Where(rows.in_range, rows.numbers, ScalarOf(e.builder, count, DType::kInt64)) : rows.numbers;
  const Dims dims = Join({Product(DimsOf(rows.numbers))}, DimsAt(e.x, rows.rest));
  const Value updates = ReshapeTo(Transpose(e.in[2], rows.places), dims);
  const Value spread = ExpandTo(Along(ReshapeTo(numbers, {dims[0]}), 0, std::ssize(dims)), dims);
  const std::string kind = e.op() == "scatter" ? "none" : e.op().substr(std::size("scatter"));
  const Value placed =
      Emit("ScatterElements", {Pad(AsRows(e.x, rows), 0, {0}, {drops}), spread, kind == "sub" ? -updates : updates},
           {{"reduction", kind == "sub" ? "add" : kind}});
  const Ints order = Joined(rows.addressed, rows.rest);
  return Transpose(ReshapeTo(drops ? Slice(placed, 0, 0, -1) : placed, DimsAt(e.x, order)), Inverse(order));
}

Value StartWithin(E e, int64_t axis, Dim size, Value start) {
  return Clamp(start, 0, ScalarOf(e.builder, DimOf(e.x, axis) - size, DType::kInt64));
}

// A gather, since no slice of a compiled function may start at a computed place.
Value SlicedAt(E e) {
  Value x = e.x;
  for (int64_t axis = 0; const Dim size : e.Extents("slice_sizes")) {
    if (e.Param("slice_sizes")[axis] != e.Param("operand_shape").at(axis))
      x = Emit("Gather", {x, Iota(e.builder, size) + StartWithin(e, axis, size, e.in.at(1 + axis))}, {{"axis", axis}});
    ++axis;
  }
  return x;
}

Value UpdatedAt(E e) {
  Value update = e.in[1];
  Value is_inside;
  for (int64_t axis = 0; axis < e.x.rank(); ++axis) {
    if (e.Param("updates_shape").at(axis) == e.Param("operand_shape").at(axis)) continue;
    const Dim size = DimOf(e.in[1], axis);
    const Value offsets = Iota(e.builder, DimOf(e.x, axis)) - StartWithin(e, axis, size, e.in.at(2 + axis));
    const Value nearest = Clamp(offsets, 0, ScalarOf(e.builder, size - 1, DType::kInt64));
    update = Emit("Gather", {update, nearest}, {{"axis", axis}});
    const Value here = Along(Equal(offsets, nearest), axis, e.x.rank());
    is_inside = is_inside ? And(is_inside, here) : here;
  }
  return is_inside ? Select(is_inside, update, e.x) : update;
}

}  // namespace

Table IndexingPrimitives() {
  return {{"gather", Gathered},
          {"scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max", Scattered},
          {"dynamic_slice", SlicedAt},
          {"dynamic_update_slice", UpdatedAt}};
}

}  // namespace onnx_resume::jaxpr
