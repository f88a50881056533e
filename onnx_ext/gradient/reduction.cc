#include <algorithm>

#include "base/refusal.h"
#include "onnx_ext/gradient/picks.h"
#include "onnx_ext/gradient/rules.h"

namespace onnx_resume {
namespace {

using B = const Backward&;

Ints ReducedAxes(B b) {
  const int64_t rank = b.x.rank();
  if (b.node.op.starts_with("Global")) return AxisRange(2, rank);
  Ints axes = b.In(1) ? b.ConstantInts(1, "axes") : b.node.Get<Ints>("axes");
  if (axes.empty() && b.node.Int("noop_with_empty_axes") == 0) return AxisRange(0, rank);
  for (int64_t& axis : axes) axis = Axis(axis, rank);
  std::ranges::sort(axes);
  return axes;
}

// The result or its gradient, with the reduced axes back at length 1.
Value Kept(B b, Value reduced) { return b.node.Int("keepdims", 1) != 0 ? reduced : Unsqueeze(reduced, ReducedAxes(b)); }
Value SumKept(B b, Value x) { return Sum(x, ReducedAxes(b), /*keep_axes=*/true); }

Value Average(B b) {
  Dim count = 1;
  for (const int64_t axis : ReducedAxes(b)) count = count * DimOf(b.x, axis);
  return ExpandTo(Kept(b, b.g / ScalarOf(b.builder(), count, b.x.dtype())), DimsOf(b.x));
}

// Elements that tie share the gradient.
Value ReducedExtremum(B b) {
  const Value chosen = Cast(Equal(b.x, Kept(b, b.y)), b.x.dtype());
  return chosen * (Kept(b, b.g) / SumKept(b, chosen));
}

// The product of the other elements, without dividing by a zero.
Value ProductOfOthers(B b) {
  const Value is_zero = Equal(b.x, 0);
  const Value nonzero = Where(is_zero, 1, b.x);
  const Value zeros = Cast(is_zero, b.x.dtype());
  const Value product = Reduce("ReduceProd", nonzero, ReducedAxes(b), /*keep_axes=*/true);
  return Where(Equal(SumKept(b, zeros), zeros), Kept(b, b.g) * product / nonzero, 0);
}

Value SumAlongAxis(B b, Value x) { return Sum(x, {b.node.Int("axis", -1)}, /*keep_axes=*/true); }

Value UndoLogSoftmax(B b) {
  if (const Value sparse = LogSoftmaxOfPicks(b.y, b.g, b.node.Int("axis", -1))) return sparse;
  return b.g - Exp(b.y) * SumAlongAxis(b, b.g);
}

// ONNX's own definition takes the variance as a difference of two means, which loses digits when the mean is large.
Value LayerNormalization(B b) {
  if (b.input == 2) return Unbroadcast(b.g, b.x, b.y.shape());
  const Value x = b.In(0);
  const Ints axes = AxisRange(Axis(b.node.Int("axis", -1), x.rank()), x.rank());
  const auto mean = [&](Value value) { return Mean(value, axes, /*keep_axes=*/true); };
  const Value centered = x - mean(x);
  const Value inverse_deviation = 1 / Sqrt(mean(Square(centered)) + b.node.Get("epsilon", 1e-5F));
  const Value normalized = centered * inverse_deviation;
  if (b.input == 1) return Unbroadcast(b.g * normalized, b.x, b.y.shape());
  const Value scaled = b.g * b.In(1);
  return (scaled - mean(scaled) - normalized * mean(scaled * normalized)) * inverse_deviation;
}

}  // namespace

std::vector<GradientRule> ReductionGradients() {
  return {
      {"CumSum",
       [](B b) {
         return Emit("CumSum", {b.g, b.In(1)},
                     {{"exclusive", b.node.Int("exclusive")}, {"reverse", 1 - b.node.Int("reverse")}});
       }},
      {"GlobalAveragePool", Average},
      {"GlobalMaxPool", ReducedExtremum},
      {"LayerNormalization", LayerNormalization},
      {"LogSoftmax", UndoLogSoftmax},
      {"ReduceL1", [](B b) { return Kept(b, b.g) * Sign(b.x); }},
      {"ReduceL2", [](B b) { return Kept(b, Where(Equal(b.y, 0), 0, b.g / b.y)) * b.x; }},
      {"ReduceLogSum", [](B b) { return ExpandTo(Kept(b, b.g * Exp(-b.y)), DimsOf(b.x)); }},
      {"ReduceLogSumExp", [](B b) { return Kept(b, b.g) * Exp(b.x - Kept(b, b.y)); }},
      {"ReduceMax", ReducedExtremum},
      {"ReduceMean", Average},
      {"ReduceMin", ReducedExtremum},
      {"ReduceProd", ProductOfOthers},
      {"ReduceSum", [](B b) { return ExpandTo(Kept(b, b.g), DimsOf(b.x)); }},
      {"ReduceSumSquare", [](B b) { return Kept(b, b.g * 2) * b.x; }},
      {"Softmax", [](B b) { return b.y * (b.g - SumAlongAxis(b, b.g * b.y)); }},
  };
}

}  // namespace onnx_resume
