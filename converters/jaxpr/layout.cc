// Primitives that only move elements.
#include <algorithm>

#include "converters/jaxpr/equation.h"

namespace onnx_resume::jaxpr {

Ints AxesExcept(int64_t rank, const Ints& first, const Ints& second) {
  Ints axes = AxisRange(0, rank);
  std::erase_if(axes, [taken = Joined(first, second)](int64_t axis) { return std::ranges::count(taken, axis) > 0; });
  return axes;
}

Ints Joined(Ints first, const Ints& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Ints Inverse(const Ints& permutation) {
  Ints inverse(permutation.size());
  for (int64_t place = 0; const int64_t axis : permutation) inverse.at(axis) = place++;
  return inverse;
}

Dims DimsAt(Value x, const Ints& axes) {
  Dims dims;
  for (const int64_t axis : axes) dims.push_back(DimOf(x, axis));
  return dims;
}

namespace {

Value PaddedWith(Value x, const Dims& before, const Dims& after, Value fill) {
  if (x.dtype() == DType::kBool) return Cast(PaddedWith(ToFloat(x), before, after, ToFloat(fill)), DType::kBool);
  if (const Tensor* known = BuilderOf(x).ConstantOf(fill)) return Pad(x, 0, before, after, known->Item());
  return Where(Equal(Pad(ToFloat(FullLike(x, 1)), 0, before, after), 0), fill, Pad(x, 0, before, after));
}

Value Padded(E e) {
  Value x = e.x;
  Dims before;
  Dims after;
  for (const Json& amounts : e.Param("padding_config")) {
    x = Spread(x, std::ssize(before), amounts.at(2), e.in[1]);
    before.push_back(e.ExtentOf(amounts.at(0)));
    after.push_back(e.ExtentOf(amounts.at(1)));
  }
  return before.empty() ? x : PaddedWith(x, before, after, e.in[1]);
}

Value Broadcast(E e) {
  const Ints kept = e.IntList("broadcast_dimensions");
  const Json& shape = e.Param("shape");
  const Value lined_up = Unsqueeze(e.x, AxesExcept(std::ssize(shape), kept));
  for (size_t axis = 0; const int64_t extent : lined_up.shape()) {
    if (shape[axis++] != 1 && extent == 1) return ExpandTo(lined_up, e.dims());
  }
  return lined_up;
}

Value Sliced(E e) {
  const Dims starts = e.Extents("start_indices");
  const Dims ends = e.Extents("limit_indices");
  const Json& shape = e.node["outputs"][0]["shape"];
  Value x = e.x;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t step = e.Param("strides").is_null() ? 1 : e.Param("strides").at(axis).get<int64_t>();
    if (shape[axis] != e.Param("operand_shape").at(axis)) x = Slice(x, axis, starts[axis], ends[axis], step);
  }
  return x;
}

Value Stacked(E e) {
  Values parts = e.in;
  for (Value& part : parts) part = Unsqueeze(part, {e.Int("axis")});
  return Concat(parts, e.Int("axis"));
}

Values Unstacked(E e) {
  Values parts;
  while (parts.size() < e.node["outputs"].size()) parts.push_back(Take(e.x, e.Int("axis"), std::ssize(parts)));
  return parts;
}

Values InParts(E e) {
  Values parts;
  for (Dim end = 0; const Dim size : e.Extents("sizes")) {
    const Dim begin = std::exchange(end, end + size);
    parts.push_back(Slice(e.x, e.Int("axis"), begin, end));
  }
  return parts;
}

Value Counting(E e) {
  const Dims dims = e.dims();
  const Value numbers = Cast(Iota(e.builder, dims.at(e.Int("dimension"))), e.dtype());
  return dims.size() == 1 ? numbers : ExpandTo(Along(numbers, e.Int("dimension"), std::ssize(dims)), dims);
}

Value Reversed(E e) {
  Value x = e.x;
  for (const int64_t axis : e.IntList("dimensions")) x = Reverse(x, axis);
  return x;
}

Value Reshaped(E e) {
  return ReshapeTo(e.Param("dimensions").is_null() ? e.x : Transpose(e.x, e.IntList("dimensions")), e.dims());
}

}  // namespace

Value Spread(Value x, int64_t axis, int64_t gaps, Value fill) {
  if (gaps == 0) return x;
  Dims dims = DimsOf(x);
  Dims after(dims.size() + 1, 0);
  after[axis + 1] = gaps;
  const Value padded = PaddedWith(Unsqueeze(x, {axis + 1}), Dims(after.size(), 0), after, fill);
  dims[axis] = dims[axis] * (gaps + 1);
  return Slice(ReshapeTo(padded, dims), axis, 0, -gaps);
}

Table LayoutPrimitives() {
  return {
      {"copy device_put mesh_cast name optimization_barrier reshard sharding_constraint stage",
       [](E e) { return e.in; }},
      {"broadcast_in_dim", Broadcast},
      {"concatenate", [](E e) { return Concat(e.in, e.Int("dimension")); }},
      {"empty empty2", [](E e) { return Full(e.builder, e.dims(), 0, e.dtype()); }},
      {"iota", Counting},
      {"pad", Padded},
      {"reshape", Reshaped},
      {"rev", Reversed},
      {"slice", Sliced},
      {"split", InParts},
      {"squeeze", [](E e) { return Squeeze(e.x, e.IntList("dimensions")); }},
      {"stack", Stacked},
      {"tile", [](E e) { return ReshapeTo(Emit("Tile", {e.x, Pack(e.builder, e.Extents("reps"))}), e.dims()); }},
      {"transpose", [](E e) { return Transpose(e.x, e.IntList("permutation")); }},
      {"unstack", Unstacked},
  };
}

}  // namespace onnx_resume::jaxpr
