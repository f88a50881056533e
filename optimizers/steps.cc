#include "optimizers/steps.h"

#include <numeric>

#include "base/limits.h"

namespace onnx_resume {
namespace {

Value EndsPeriod(Value finished, int64_t period) { return Equal(Mod(finished + 1, static_cast<double>(period)), 0); }

void Accumulate(const BoundSpec& s, StepState& state) {
  const auto batches = static_cast<double>(s->Integer("batches"));
  state.applies = EndsPeriod(state.count, s->Integer("batches"));
  if (!s->Flag("count_batches")) state.updates = state.count / batches;
  for (Moving& parameter : state.parameters) {
    const Value sum = parameter.slots["gradient_sum"] + parameter.gradient.Dense();
    parameter.slots["gradient_sum"] = Where(state.applies, 0, sum);
    parameter.gradient = {sum / batches};
  }
}

void ClipValue(const BoundSpec& s, StepState& state) {
  for (Moving& parameter : state.parameters) {
    parameter.gradient.values = Clamp(parameter.gradient.values, -s["limit"], s["limit"]);
  }
}

Value ClipFactor(const BoundSpec& s, Value norm) {
  return s["limit"] / Max(s->Has("epsilon") ? norm + s["epsilon"] : norm, s["limit"]);
}

void ClipNorm(const BoundSpec& s, StepState& state) {
  for (Moving& parameter : state.parameters) {
    Value& gradient = parameter.gradient.values;
    gradient = gradient * ClipFactor(s, Norm(gradient));
  }
}

void ClipGlobalNorm(const BoundSpec& s, StepState& state) {
  Value squares = s.algebra->Constant(0, DType::kFloat32);
  for (const Moving& parameter : state.parameters) squares = squares + Sum(Square(parameter.gradient.values));
  const Value factor = ClipFactor(s, Sqrt(squares));
  for (Moving& parameter : state.parameters) parameter.gradient.values = parameter.gradient.values * factor;
}

void Ema(const BoundSpec& s, StepState& state) {
  Value momentum = s["momentum"];
  if (s->Flag("restart_at_first_update")) momentum = Where(Equal(state.updates, 0), 0, momentum);
  if (s->Has("start_step")) {
    const Value since_start = ToFloat(state.updates) - s["start_step"];
    if (s->Flag("ramp")) momentum = Min(momentum, (1 + since_start) / (10 + since_start));
    momentum = Where(Less(since_start, 0), 0, momentum);
  }
  for (Moving& parameter : state.parameters) {
    const Value average = parameter.slots["average"] =
        momentum * parameter.slots["average"] + (1 - momentum) * parameter.weight;
    if (const int64_t period = s->Integer("overwrite_every"); period > 0) {
      parameter.weight = Where(EndsPeriod(state.updates, period), average, parameter.weight);
    }
  }
}

void Lookahead(const BoundSpec& s, StepState& state) {
  const Value synchronizes = EndsPeriod(state.updates, s->Integer("period"));
  for (Moving& parameter : state.parameters) {
    Value& slow = parameter.slots["slow"];
    slow = Where(synchronizes, slow + s["step_size"] * (parameter.weight - slow), slow);
    parameter.weight = Where(synchronizes, slow, parameter.weight);
  }
}

constexpr double kNormEpsilon = 1e-7;

Value NormsAlong(const BoundSpec& s, Value weight) {
  const std::vector<double> axes = s->Numbers("axes");
  return Sqrt(Sum(Square(weight), Ints(axes.begin(), axes.end()), /*keep_axes=*/true));
}

Value NormRange(const BoundSpec& s, Value weight) {
  const Value norms = NormsAlong(s, weight);
  const Value wanted = s["rate"] * Clamp(norms, s["min"], s["max"]) + (1 - s["rate"]) * norms;
  return weight * (wanted / (kNormEpsilon + norms));
}

}  // namespace

const std::vector<StepEntry>& Steps() {
  using enum StepEntry::Phase;
  static const DeclaredSettings norm_limit = {Required("limit"), {"epsilon", 0.0}};
  static const std::vector<StepEntry> steps = {
      {"accumulate",
       "Updates the weights with the mean gradient of every `batches` batches",
       {InRange(Required<int64_t>("batches"), 1, limits::kCount), {"count_batches", false}},
       kBeforeRule,
       Accumulate,
       "gradient_sum"},
      {"clip_value", "Clamps each element of the gradient to `limit`", {Required("limit")}, kBeforeRule, ClipValue},
      {"clip_norm", "Scales each gradient down to the norm `limit`", norm_limit, kBeforeRule, ClipNorm},
      {"clip_global_norm", "Scales the optimizer's gradients down together until their norm plus `epsilon` is `limit`",
       norm_limit, kBeforeRule, ClipGlobalNorm},
      {"ema",
       "Tracks the weights with `momentum`, and replaces them every `overwrite_every` updates",
       {Required("momentum"),
        {"overwrite_every", int64_t{0}},
        {"restart_at_first_update", false},
        Optional("start_step"),
        {"ramp", false}},
       kAfterRule,
       Ema,
       "average",
       true},
      {"lookahead",
       "Every `period` updates, moves slow weights by `step_size` and restarts from them",
       {InRange(Required<int64_t>("period"), 1, limits::kCount), Required("step_size")},
       kAfterRule,
       Lookahead,
       "slow",
       true},
  };
  return steps;
}

const std::vector<WeightDecayEntry>& WeightDecays() {
  static const std::vector<WeightDecayEntry> decays = {
      {"coupled", "`g += amount * w`", [](Value amount, Value, Value& w, Value& g) { g = g + amount * w; }},
      {"rate_scaled", "`w -= learning_rate * amount * w`",
       [](Value amount, Value rate, Value& w, Value&) { w = w - w * (amount * rate); }},
      {"plain", "`w -= amount * w`", [](Value amount, Value, Value& w, Value&) { w = w - amount * w; }},
  };
  return decays;
}

const std::vector<ConstraintEntry>& Constraints() {
  static const DeclaredSetting axes = Required<std::vector<double>>("axes");
  static const std::vector<ConstraintEntry> constraints = {
      {"non_negative", "Sets negative elements to 0", {}, [](const BoundSpec&, Value w) { return Max(w, 0); }},
      {"unit_norm",
       "Scales the norms over `axes` to 1",
       {axes},
       [](const BoundSpec& s, Value w) { return w / (kNormEpsilon + NormsAlong(s, w)); }},
      {"norm_range",
       "Moves the norms over `axes` between `min` and `max`, by the share `rate`",
       {axes, Required("min"), Required("max"), Required("rate")},
       NormRange},
  };
  return constraints;
}

}  // namespace onnx_resume
