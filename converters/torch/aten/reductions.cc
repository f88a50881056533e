// Operators that reduce, accumulate or sort along axes.
#include "converters/torch/aten/call.h"

namespace onnx_resume::torch::aten {

Values FirstExtreme(Value x, int64_t axis, bool greatest) {
  const Value index = Emit(greatest ? "ArgMax" : "ArgMin", {x}, {{"axis", axis}});
  return {GatherElements(x, axis, index), index};
}

namespace {

// None means all.
Ints ReducedAxes(C c) {
  const Ints axes = c.IntList("dim");
  return axes.empty() || c.x().rank() == 0 ? AxisRange(0, c.x().rank()) : axes;
}

Value Over(C c, const std::string& op, Value x) { return Reduce(op, x, ReducedAxes(c), c.Flag("keepdim")); }

Value CountOfTrue(C c, bool wanted) {
  const Value is_true = Cast(c.x(), DType::kBool);
  return Over(c, "ReduceSum", Cast(wanted ? is_true : Not(is_true), DType::kInt64));
}

Value IndexOfExtreme(C c) {
  const Value x = c.x().dtype() == DType::kBool ? ToFloat(c.x()) : c.x();
  const Value index = FirstExtreme(c.Has("dim") ? x : Flat(x), c.Axis(), c.op() == "argmax")[1];
  if (!c.Has("dim")) return ReshapeTo(index, Dims(c.Flag("keepdim") ? x.rank() : 0, 1));
  return c.Flag("keepdim") ? index : Squeeze(index, {c.Axis()});
}

Results Spread(C c) {
  const Value x = c.x();
  Dim count = 1;
  for (const int64_t axis : ReducedAxes(c)) count = count * DimOf(x, axis);
  const Value freedom = Max(ScalarOf(c.builder, count, x.dtype()) - c.Number("correction", c.Number("unbiased", 1)), 0);
  const Value centered = x - Mean(x, ReducedAxes(c), /*keep_axes=*/true);
  // The gradient of this root is 0 at 0.
  return {c.op().starts_with("std") ? Over(c, "ReduceL2", centered) / Sqrt(freedom)
                                    : Over(c, "ReduceSum", Square(centered)) / freedom,
          Over(c, "ReduceMean", x)};
}

// Its gradient is 0 at 0.
Value RootOf(Value x, double power) { return Where(Equal(x, 0), 0, Pow(Where(Equal(x, 0), 1, x), power)); }

Value NormOver(Value x, double order, const Ints& axes, bool keep_axes) {
  if (order == 2 && !axes.empty()) return Reduce("ReduceL2", x, axes, keep_axes);
  if (order == 0) return Sum(ToFloat(Not(Equal(x, 0))), axes, keep_axes);
  if (std::isinf(order)) return Reduce(order > 0 ? "ReduceMax" : "ReduceMin", Abs(x), axes, keep_axes);
  return order == 1 ? Sum(Abs(x), axes, keep_axes) : RootOf(Sum(RootOf(Abs(x), order), axes, keep_axes), 1 / order);
}

Value VectorNorm(C c) {
  return NormOver(c.PromotedX(), c.Number("ord", c.Number("p", 2)), ReducedAxes(c), c.Flag("keepdim"));
}

Value Distances(C c) {
  constexpr int64_t kMostDirect = 25;
  const Value a = c.Tensor("x1");
  const Value b = c.Tensor("x2");
  // As PyTorch does for many points, which saves memory and rounds in another way.
  const int64_t mode = c.Int("compute_mode");
  const bool are_many = a.shape().at(a.rank() - 2) > kMostDirect || b.shape().at(b.rank() - 2) > kMostDirect;
  if (c.Number("p", 2) == 2 && (mode == 1 || (mode == 0 && are_many))) {
    const Value columns = MoveAxis(b, -1, -2);
    return RootOf(Relu(Sum(Square(a), {-1}, true) + Sum(Square(columns), {-2}, true) - MatMul(a, columns) * 2), 0.5);
  }
  return NormOver(Unsqueeze(a, {-2}) - Unsqueeze(b, {-3}), c.Number("p", 2), {-1}, /*keep_axes=*/false);
}

// Each result is `combine` of the one before and the element.
Value Accumulated(C c, double start, Value (*combine)(Value, Value)) {
  const Value x = MoveAxis(c.PromotedX(), c.Axis(), 0);
  const Values results = c.builder.Scan({Full(c.builder, DimsOf(x, 1, x.rank()), start, x.dtype())}, {x},
                                        [&](const Values& items) { return Values(2, combine(items[0], items[1])); });
  return MoveAxis(ReshapeTo(results[1], DimsOf(x)), 0, c.Axis());
}

// ONNX's order is stable.
Results Ranked(C c) {
  c.Ignore({"sorted", "stable"});
  const int64_t axis = c.Axis("dim", -1);
  const Value x = c.x().dtype() == DType::kBool ? ToFloat(c.x()) : c.x();
  const int64_t largest = c.op() == "topk" ? c.Flag("largest", true) : c.Flag("descending");
  const Dim count = c.Extent("k", DimOf(x, axis));
  Values found =
      c.builder.Add({.op = "TopK", .outputs = {"", ""}, .attributes = {{"axis", axis}, {"largest", largest}}},
                    {x, count.In(c.builder)});
  return c.op() == "argsort" ? Values{found[1]} : found;
}

Value Differences(C c) {
  const int64_t axis = c.Axis("dim", -1);
  Values parts;
  for (const char* key : {"prepend", "self", "append"}) {
    if (c.Has(key)) parts.push_back(c.Promoted(key));
  }
  Value x = Concat(parts, axis);
  for (int64_t round = 0; round < c.Int("n", 1); ++round) x = Slice(x, axis, 1, INT64_MAX) - Slice(x, axis, 0, -1);
  return x;
}

}  // namespace

Operators ReductionOperators() {
  return {
      {"sum", [](C c) { return Over(c, "ReduceSum", c.PromotedX()); }},
      {"mean", [](C c) { return Over(c, "ReduceMean", c.PromotedX()); }},
      {"prod", [](C c) { return Over(c, "ReduceProd", c.PromotedX()); }},
      {"amax", [](C c) { return Over(c, "ReduceMax", c.PromotedX()); }},
      {"amin", [](C c) { return Over(c, "ReduceMin", c.PromotedX()); }},
      {"logsumexp", [](C c) { return Over(c, "ReduceLogSumExp", c.PromotedX()); }},
      {"any _is_any_true", [](C c) { return Greater(CountOfTrue(c, true), 0); }},
      {"all _is_all_true", [](C c) { return Equal(CountOfTrue(c, false), 0); }},
      {"count_nonzero", [](C c) { return CountOfTrue(c, true); }},
      {"argmax argmin", IndexOfExtreme},
      {"var std var_mean std_mean", Spread},
      {"linalg_vector_norm norm", VectorNorm},
      {"cdist _cdist_forward", Distances},
      {"cumsum", [](C c) { return CumulativeSum(c.PromotedX(), c.Axis()); }},
      {"cumprod", [](C c) { return Accumulated(c, 1, [](Value before, Value x) { return before * x; }); }},
      {"cummax",
       [](C c) {
         return Accumulated(c, IsFloat(c.dtype()) ? -INFINITY : -0x1p62,
                            [](Value before, Value x) { return Max(x, before); });
       }},
      {"topk sort argsort", Ranked},
      {"diff", Differences},
  };
}

}  // namespace onnx_resume::torch::aten
