// Notation: w weight, g gradient, lr rate, t the update's number from 1, c1 = 1 - beta1^t, c2 = 1 - beta2^t.
#include "optimizers/rules.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/limits.h"
#include "base/refusal.h"
#include "base/registry.h"
#include "optimizers/custom_rule.h"

namespace onnx_resume {
namespace {

using Slots = std::vector<SlotSpec>;

// average = decay * average + (1 - decay) * sample
Value Track(Value& average, Value decay, Value sample) { return average = average + (sample - average) * (1 - decay); }

// Some dialects work out scalars in Python, and so in double precision.
Value Scalar(const RuleCall& c, Value x) { return c.settings->Flag("double_scalars") ? ToDouble(x) : ToFloat(x); }

Value Correction(const RuleCall& c, const std::string& beta) {
  return ToFloat(1 - Pow(Scalar(c, c.settings[beta]), Scalar(c, c.count + 1)));
}

Value Root(const RuleCall& c, Value x) {
  return c.settings->Text("epsilon_at") == "inside" ? Sqrt(x + c.settings["epsilon"]) : Sqrt(x) + c.settings["epsilon"];
}

Value Mean(Value x) { return Sum(x) / static_cast<double>(ElementCount(x.shape())); }

Value MeanAlong(Value x, int64_t axis) {
  return Sum(x, {axis}, /*keep_axes=*/true) / static_cast<double>(x.shape()[x.rank() + axis]);
}

// w -= lr * g
void Sgd(RuleCall& c) { c.weight = c.weight - c.rate * c.gradient; }

// With the rate in the buffer:  b = mu*b - lr*g;  w += nesterov ? mu*b - lr*g : b
// Without:  b = mu*b + (t == 1 ? 1 : 1 - dampening)*g;  w -= lr * (nesterov ? g + mu*b : b)
void Momentum(RuleCall& c) {
  const bool rate_in_buffer = c.settings->Flag("rate_in_buffer");
  const Value mu = c.settings["momentum"];
  const Value push = rate_in_buffer ? -c.rate * c.gradient : c.gradient;
  const Value damped =
      c.settings->Has("dampening") ? Where(Equal(c.count, 0), 1, 1 - c.settings["dampening"]) * push : push;
  const Value buffer = c.slots["momentum"] = mu * c.slots["momentum"] + damped;
  const Value move = c.settings->Flag("nesterov") ? push + mu * buffer : buffer;
  c.weight = rate_in_buffer ? c.weight + move : c.weight - c.rate * move;
}

Slots OneMomentum(const Spec& /*rule*/, const Shape& shape) { return {{"momentum", shape}}; }

Slots TwoMoments(const Spec& rule, const Shape& shape) {
  Slots slots = {{"m", shape}, {"v", shape}};
  if (rule.Flag("amsgrad")) slots.push_back({"v_max", shape});
  return slots;
}

struct Moments {
  Value m;
  Value v;
};

// m <- g, v <- g*g. With AMSGrad the largest v so far stands in for v.
Moments TrackMoments(RuleCall& c) {
  const Value m = Track(c.slots["m"], c.settings["beta1"], c.gradient);
  const Value v = Track(c.slots["v"], c.settings["beta2"], c.Squares());
  if (!c.settings->Flag("amsgrad")) return {m, v};
  if (c.settings->Text("amsgrad_of") != "corrected") return {m, c.slots["v_max"] = Max(c.slots["v_max"], v)};
  const Value c2 = Correction(c, "beta2");
  c.slots["v_max"] = Max(c.slots["v_max"], v / c2);
  return {m, c.slots["v_max"] * c2};
}

// scale * x / D, where D = sqrt(v/c2) + eps, or (sqrt(v) + eps) / sqrt(c2) if epsilon is added to the raw root.
Value OverRoot(const RuleCall& c, Value scale, Value x, Value v) {
  const Value root_c2 = Sqrt(Correction(c, "beta2"));
  const Value epsilon =
      c.settings->Text("epsilon_at") == "raw" ? c.settings["epsilon"] : c.settings["epsilon"] * root_c2;
  return (scale * root_c2) * x / (Sqrt(v) + epsilon);
}

// w -= lr * (m/c1) / D
void Adam(RuleCall& c) {
  const auto [m, v] = TrackMoments(c);
  const Value rate = c.settings->Has("rate_scale") ? c.rate * c.settings["rate_scale"] : c.rate;
  c.weight = c.weight - OverRoot(c, rate / Correction(c, "beta1"), m, v);
  if (c.settings->Has("decay_after")) c.weight = c.weight - c.weight * (c.settings["decay_after"] * c.rate);
}

// top = 2/(1 - beta2) - 1;  k = top - 2*t*beta2^t/c2;  r = sqrt((k-4)(k-2)top / ((top-4)(top-2)k))
// w -= lr * (m/c1) * (k >= threshold ? r/D : 1)
void RAdam(RuleCall& c) {
  const auto [m, v] = TrackMoments(c);
  const Value beta2 = Scalar(c, c.settings["beta2"]);
  const Value t = Scalar(c, c.count + 1);
  const Value top = 2 / (1 - beta2) - 1;
  const Value k = top - 2 * t * Pow(beta2, t) * (1 / (1 - Pow(beta2, t)));
  const Value r = ToFloat(Sqrt((k - 4) / (top - 4) * (k - 2) / (top - 2) * top / k));
  const Value scale = c.rate / Correction(c, "beta1");
  c.weight =
      c.weight - Where(LessOrEqual(Scalar(c, c.settings["threshold"]), k), OverRoot(c, scale * r, m, v), scale * m);
}

Slots NadamSlots(const Spec& rule, const Shape& shape) {
  Slots slots = TwoMoments(rule, shape);
  slots.push_back({"momentum_product", {}, 1});
  return slots;
}

// mu(t) = beta1 * (1 - 0.96^(psi*t) / 2);  P *= mu(t)
// w -= lr * (mu(t+1)*m / (1 - P*mu(t+1)) + (1 - mu(t))*g / (1 - P)) / D
void Nadam(RuleCall& c) {
  const auto [m, v] = TrackMoments(c);
  const auto mu = [&](Value t) {
    return c.settings["beta1"] * (1 - 0.5 * Pow(0.96, c.settings["momentum_decay"] * t));
  };
  const Value now = mu(c.Time());
  const Value next = mu(c.Time() + 1);
  const Value product = c.slots["momentum_product"] = c.slots["momentum_product"] * now;
  const Value ahead = next / (1 - product * next) * m + (1 - now) / (1 - product) * c.gradient;
  c.weight = c.weight - OverRoot(c, c.rate, ahead, v);
}

// u = (m/c1)/D + weight_decay*w;  w -= lr * (|w|/|u|, or 1 if either is 0) * u
void Lamb(RuleCall& c) {
  const auto [m, v] = TrackMoments(c);
  Value update = OverRoot(c, 1 / Correction(c, "beta1"), m, v);
  if (c.settings->Has("weight_decay")) update = update + c.settings["weight_decay"] * c.weight;
  Value rate = c.rate;
  if (c.settings->Flag("trust_ratio")) {
    const Value weight_norm = Norm(c.weight);
    const Value update_norm = Norm(update);
    rate = rate * Where(And(Greater(weight_norm, 0), Greater(update_norm, 0)), weight_norm / update_norm, 1);
  }
  c.weight = c.weight - rate * update;
}

// u = max(beta2*u, |g|);  w -= lr * (m/c1) / (u + eps). With epsilon at "max", it is added to |g| instead.
void Adamax(RuleCall& c) {
  const bool in_max = c.settings->Text("epsilon_at") == "max";
  const Value epsilon = c.settings["epsilon"];
  const Value m = Track(c.slots["m"], c.settings["beta1"], c.gradient);
  const Value u = c.slots["u"] =
      Max(c.settings["beta2"] * c.slots["u"], in_max ? c.Magnitudes() + epsilon : c.Magnitudes());
  c.weight = c.weight - c.rate / Correction(c, "beta1") * m / (in_max ? u : u + epsilon);
}

// a += g*g;  w -= lr / (1 + rate_decay*(t - 1)) * g / root(a)
void Adagrad(RuleCall& c) {
  const Value sum = c.slots["accumulator"] = c.slots["accumulator"] + c.Squares();
  const Value rate =
      c.settings->Has("rate_decay") ? c.rate / (1 + c.settings["rate_decay"] * ToFloat(c.count)) : c.rate;
  c.weight = c.weight - rate * c.gradient / Root(c, sum);
}

// v <- g*g;  s = g * sqrt(d + eps) / sqrt(v + eps);  d <- s*s;  w -= lr*s
void Adadelta(RuleCall& c) {
  const Value epsilon = c.settings["epsilon"];
  const Value v = Track(c.slots["v"], c.settings["rho"], c.Squares());
  const Value ratio = Sqrt(c.slots["delta"] + epsilon) / Sqrt(v + epsilon);
  Track(c.slots["delta"], c.settings["rho"], c.Squares() * Square(ratio));
  c.weight = c.weight - c.rate * c.gradient * ratio;
}

Slots RmsPropSlots(const Spec& rule, const Shape& shape) {
  Slots slots = {{"v", shape}};
  if (rule.Has("momentum")) slots.push_back({"momentum", shape});
  if (rule.Flag("centered")) slots.push_back({"mean", shape});
  return slots;
}

// v <- g*g;  centered: mean <- g;  s = g / root(v - mean^2);  b = mu*b + lr*s;  w -= b
// Without the rate in the buffer:  b = mu*b + s;  w -= lr*b
void RmsProp(RuleCall& c) {
  Value variance = Track(c.slots["v"], c.settings["rho"], c.Squares());
  if (c.settings->Flag("centered")) variance = variance - Square(Track(c.slots["mean"], c.settings["rho"], c.gradient));
  const bool rate_first = c.settings->Flag("rate_in_buffer");
  Value move = (rate_first ? c.rate * c.gradient : c.gradient) / Root(c, variance);
  if (c.settings->Has("momentum")) move = c.slots["momentum"] = c.settings["momentum"] * c.slots["momentum"] + move;
  c.weight = c.weight - (rate_first ? move : c.rate * move);
}

// A = a + g*g;  q = -rate_power;  z += g + 2*l2_shrinkage*w - (A^q - a^q)*w/lr
// w = (clamp(z, -l1, l1) - z) / ((A^q + beta)/lr + 2*l2)
void Ftrl(RuleCall& c) {
  const BoundSpec& s = c.settings;
  const Value before = Pow(c.slots["accumulator"], -s["rate_power"]);
  c.slots["accumulator"] = c.slots["accumulator"] + c.Squares();
  const Value after = Pow(c.slots["accumulator"], -s["rate_power"]);
  const Value pull = c.gradient + 2 * s["l2_shrinkage"] * c.weight;
  const Value z = c.slots["linear"] = c.slots["linear"] + (pull - (after - before) / c.rate * c.weight);
  c.weight = (Clamp(z, -s["l1"], s["l1"]) - z) / ((after + s["beta"]) / c.rate + 2 * s["l2"]);
}

// w -= lr * sign(beta1*m + (1 - beta1)*g);  m <- g with beta2
void Lion(RuleCall& c) {
  const Value beta1 = c.settings["beta1"];
  c.weight = c.weight - c.rate * Sign(beta1 * c.slots["momentum"] + (1 - beta1) * c.gradient);
  Track(c.slots["momentum"], c.settings["beta2"], c.gradient);
}

// The axes that Adafactor's rows and columns are averaged over: the last two, or else the longest two if both reach
// `least_factored`. Empty if the weight is not factored.
Ints FactoredAxes(const Spec& rule, const Shape& shape) {
  if (shape.size() < 2) return {};
  Ints axes(shape.size());
  std::iota(axes.begin(), axes.end(), -std::ssize(shape));
  const auto extent = [&](int64_t axis) { return shape.end()[axis]; };
  if (rule.Has("least_factored")) std::ranges::stable_sort(axes, {}, extent);
  const int64_t second = axes[axes.size() - 2];
  return static_cast<double>(extent(second)) < rule.NumberOr("least_factored", 0) ? Ints{} : Ints{axes.back(), second};
}

Slots AdafactorSlots(const Spec& rule, const Shape& shape) {
  const Ints axes = FactoredAxes(rule, shape);
  if (axes.empty()) return {{"v", shape}};
  Slots slots = {{"row", shape}, {"column", shape}};
  for (size_t i = 0; i < slots.size(); ++i) slots[i].shape.erase(slots[i].shape.end() + axes[i]);
  return slots;
}

// beta = 1 - t^beta2_decay;  V <- g*g + epsilon1, or for a matrix the product of its tracked row and column means.
// u = g/sqrt(V);  w -= min(lr, 1/sqrt(t)) * max(epsilon2, rms(w)) * u / max(1, rms(u)/clip_threshold)
// With epsilon at "floor", epsilon1 is not added, but is the least value of each divisor.
void Adafactor(RuleCall& c) {
  const BoundSpec& s = c.settings;
  const Value beta = 1 - Pow(c.Time(), s["beta2_decay"]);
  const bool floored = s->Text("epsilon_at") == "floor";
  const Value squares = floored ? c.Squares() : c.Squares() + s["epsilon1"];
  // Track would cancel a tiny sample against the old average at t = 1.
  const auto blend = [&](const std::string& name, Value sample) {
    Value& slot = c.slots[name];
    slot = beta * slot + (1 - beta) * Reshape(sample, slot.shape());
    return Reshape(slot, sample.shape());
  };
  Value variance;
  if (const Ints axes = FactoredAxes(*s.spec, c.weight.shape()); axes.empty()) {
    variance = blend("v", squares);
  } else {
    const Value rows = blend("row", MeanAlong(squares, axes[0]));
    const Value total = floored ? Max(MeanAlong(rows, axes[1]), s["epsilon1"]) : MeanAlong(rows, axes[1]);
    variance = rows / total * blend("column", MeanAlong(squares, axes[1]));
  }
  if (floored) variance = Max(variance, Square(s["epsilon1"]));
  const Value capped = s->Flag("uncapped") ? c.rate : Min(c.rate, 1 / Sqrt(c.Time()));
  const Value rate = s->Flag("absolute_rate") ? c.rate : capped * Max(s["epsilon2"], Sqrt(Mean(Square(c.weight))));
  if (s->Has("weight_decay"))
    c.weight = c.weight - c.weight * (s->Flag("plain_decay") ? s["weight_decay"] : s["weight_decay"] * c.rate);
  const Value clip = Max(1, Sqrt(Mean(c.Squares() / variance)) / s["clip_threshold"]);
  c.weight = c.weight - rate / clip * (c.gradient / Sqrt(variance));
}

// The nearest number with bfloat16's eight significant bits, by Veltkamp's splitting.
Value RoundToBFloat16(Value x) {
  const Value scaled = x * 65537;
  return scaled - (scaled - x);
}

// Newton-Schulz iterations on a matrix that is at least as wide as it is tall.
Value Orthogonalize(const BoundSpec& s, Value x) {
  const bool narrow = s->Flag("bfloat16");
  const auto round = [&](Value value) { return narrow ? RoundToBFloat16(value) : value; };
  x = round(x);
  x = round(x / (narrow ? Max(round(Norm(x)), s["epsilon"]) : Norm(x) + 1e-7));
  for (int64_t i = 0; i < s->Integer("iterations"); ++i) {
    const Value gram = round(MatMul(x, Transpose(x, {1, 0})));
    x = round(s["a"] * x + MatMul(round(s["b"] * gram + s["c"] * MatMul(gram, gram)), x));
  }
  return x;
}

// b = mu*b + g, or b <- g if averaged;  X = the (Nesterov) momentum, orthogonalized
// w -= lr * X * (rms_rate * sqrt(max(rows, columns)), or sqrt(max(least_aspect, rows/columns)))
void Muon(RuleCall& c) {
  const BoundSpec& s = c.settings;
  const Value push = s->Flag("averaged") ? (1 - s["momentum"]) * c.gradient : c.gradient;
  const Value buffer = c.slots["momentum"] = s["momentum"] * c.slots["momentum"] + push;
  const Shape shape = c.weight.shape();
  const Ints to_wide = shape[0] > shape[1] ? Ints{1, 0} : Ints{0, 1};
  const Value x = Orthogonalize(s, Transpose(s->Flag("nesterov") ? push + s["momentum"] * buffer : buffer, to_wide));
  Value rate = s->Has("rms_rate") ? c.rate * s["rms_rate"] * std::sqrt(std::max(shape[0], shape[1])) : c.rate;
  if (s->Has("least_aspect"))
    rate = rate * Sqrt(Max(s["least_aspect"], static_cast<double>(shape[0]) / static_cast<double>(shape[1])));
  c.weight = c.weight - rate * Transpose(x, to_wide);
}

Slots AveragedSgdSlots(const Spec& rule, const Shape& shape) {
  return {{"mean_weight", shape}, {"eta", {}, rule.Number("initial_rate")}, {"mu", {}, 1}};
}

// w = w*(1 - lambda*eta) - eta*g;  mean += mu*(w - mean);  eta = lr / (1 + lambda*lr*t)^power;  mu = 1/max(1, t -
// start)
void AveragedSgd(RuleCall& c) {
  const BoundSpec& s = c.settings;
  const Value eta = c.slots["eta"];
  const Value mean = c.slots["mean_weight"];
  c.weight = c.weight * (1 - s["lambda"] * eta) - eta * c.gradient;
  c.slots["mean_weight"] = Where(Equal(c.slots["mu"], 1), c.weight, mean + (c.weight - mean) * c.slots["mu"]);
  c.slots["eta"] = c.rate / Pow(1 + s["lambda"] * c.rate * c.Time(), s["power"]);
  c.slots["mu"] = 1 / Max(1, c.Time() - s["start"]);
}

// Each element's step grows while its gradient keeps its sign. When the sign turns, the step shrinks and is not taken.
void Rprop(RuleCall& c) {
  const BoundSpec& s = c.settings;
  const Value agreement = c.gradient * c.slots["previous"];
  const Value turned = Less(agreement, 0);
  const Value factor = Where(turned, s["shrink"], Where(Greater(agreement, 0), s["grow"], 1));
  c.slots["step_size"] = Clamp(c.slots["step_size"] * factor, s["min"], s["max"]);
  c.slots["previous"] = Where(turned, 0, c.gradient);
  c.weight = c.weight - Sign(c.slots["previous"]) * c.slots["step_size"];
}

// The weight is y = (1 - beta1)*z + beta1*x, where x is the running mean of z and z -= lr * g/D.
void ScheduleFreeAdam(RuleCall& c) {
  const BoundSpec& s = c.settings;
  const Value beta1 = s["beta1"];
  const Value rate = s->Has("warmup_steps") ? c.rate * Min(c.Time() / s["warmup_steps"], 1) : c.rate;
  const Value old_z = c.slots["z"];
  const Value z = c.slots["z"] = old_z - OverRoot(c, rate, c.gradient, Track(c.slots["v"], s["beta2"], c.Squares()));
  const Value x = (c.weight - (1 - beta1) * (s->Text("x_from") == "new_z" ? z : old_z)) / beta1;
  const Value share = 1 / c.Time();
  c.weight = (1 - beta1) * z + beta1 * ((1 - share) * x + share * z);
}

// x shrunk toward 0 by `amount`, and no further.
Value Shrunk(Value x, Value amount) { return x - Clamp(x, -amount, amount); }

// With an accumulator:  a += g*g;  lr /= sqrt(a).  Then  w = shrunk(w - lr*g, lr*l1) / (1 + lr*l2)
void Proximal(RuleCall& c) {
  Value rate = c.rate;
  if (c.slots.contains("accumulator"))
    rate = rate / Sqrt(c.slots["accumulator"] = c.slots["accumulator"] + c.Squares());
  c.weight = Shrunk(c.weight - rate * c.gradient, rate * c.settings["l1"]) / (1 + rate * c.settings["l2"]);
}

// s += g;  a += g*g;  w = -lr * shrunk(s, l1*t) / (l2*t*lr + sqrt(a))
void DualAveraging(RuleCall& c) {
  const Value sum = c.slots["sum"] = c.slots["sum"] + c.gradient;
  const Value squares = c.slots["accumulator"] = c.slots["accumulator"] + c.Squares();
  c.weight =
      -c.rate * Shrunk(sum, c.settings["l1"] * c.Time()) / (c.settings["l2"] * c.Time() * c.rate + Sqrt(squares));
}

Slots ScheduleFreeSlots(const Spec& rule, const Shape& shape) {
  Slots slots = {{"z", shape, 0, /*starts_as_weight=*/true}, {"largest_rate", {}}, {"mean_count", {}}};
  if (rule.Text("scaling") != "none") slots.push_back({"v", shape});
  return slots;
}

// u = g/D + weight_decay*w;  z -= lr*u;  w += s*(z_old - w) + lr*(beta1*(1 - s) - 1)*u
// The mean of z gives update t the weight t^count_power * largest_rate^rate_power, and s is its share of their sum.
// `mean_count` is 1/s, since float32 would stop adding to the sum itself.
void ScheduleFree(RuleCall& c) {
  const BoundSpec& s = c.settings;
  const Value t = c.Time();
  Value rate = s->Has("warmup_steps") ? c.rate * Min(t / s["warmup_steps"], 1) : c.rate;
  Value update = c.gradient;
  if (s->Text("scaling") != "none") {
    const Value beta2 = ToDouble(s["beta2"]);
    const Value faded = Pow(beta2, ToDouble(c.count + 1));
    const Value v = Track(c.slots["v"], s["beta2"], c.Squares());
    update = c.gradient / (Sqrt(v / ToFloat(1 - faded)) + s["epsilon"]);
    if (s->Text("scaling") == "radam") {
      const Value top = 2 / (1 - beta2) - 1;
      const Value k = top - 2 * ToDouble(c.count + 1) * faded / (1 - faded);
      const Value r = ToFloat(Sqrt(Max((k - 4) / (top - 4) * (k - 2) / (top - 2) * top / k, 0)));
      rate = rate * Where(Greater(k, 4), r, s->Flag("silent_start") ? 0 : 1);
      update = Where(Greater(k, 4), update, c.gradient);
    }
  }
  if (s->Has("weight_decay")) update = update + s["weight_decay"] * c.weight;
  const Value before = c.slots["largest_rate"];
  const Value largest = c.slots["largest_rate"] = Max(before, rate);
  // An update at the rate 0 weighs 0^rate_power.
  const Value ratio = Where(Greater(before, 0), before / largest, Where(Greater(s["rate_power"], 0), 0, 1));
  const Value kept = Pow(ratio, s["rate_power"]) * Pow(Max(t - 1, 1) / t, s["count_power"]);
  const Value count = c.slots["mean_count"] = c.slots["mean_count"] * kept + 1;
  c.weight = c.weight + (c.slots["z"] - c.weight) / count + rate * (s["beta1"] * (1 - 1 / count) - 1) * update;
  c.slots["z"] = c.slots["z"] - rate * update;
}

}  // namespace

const std::vector<RuleEntry>& Rules() {
  static const DeclaredSettings betas = {Required("beta1"), Required("beta2")};
  static const DeclaredSettings over_root =
      betas +
      DeclaredSettings{Required("epsilon"), OneOf("epsilon_at", {"corrected", "raw"}), {"double_scalars", false}};
  static const DeclaredSettings moments =
      over_root + DeclaredSettings{{"amsgrad", false}, OneOf("amsgrad_of", {"raw", "corrected"})};
  static const DeclaredSettings root = {Required("epsilon"), OneOf("epsilon_at", {"outside", "inside"})};
  static const std::vector<RuleEntry> rules = {
      {"sgd", {}, [](const Spec&, const Shape&) { return Slots{}; }, Sgd},
      {"momentum",
       {Required("momentum"), {"nesterov", false}, {"rate_in_buffer", false}, {"dampening", 0.0}},
       OneMomentum,
       Momentum},
      {"adam", moments + DeclaredSettings{{"rate_scale", 1.0}, {"decay_after", 0.0}}, TwoMoments, Adam},
      {"radam", moments + DeclaredSettings{Required("threshold")}, TwoMoments, RAdam},
      {"nadam", moments + DeclaredSettings{Required("momentum_decay")}, NadamSlots, Nadam},
      {"lamb", moments + DeclaredSettings{{"weight_decay", 0.0}, {"trust_ratio", false}}, TwoMoments, Lamb},
      {"adamax",
       betas + DeclaredSettings{Required("epsilon"),
                                OneOf("epsilon_at", {"denominator", "max"}),
                                {"double_scalars", false}},
       [](const Spec&, const Shape& shape) { return Slots{{"m", shape}, {"u", shape}}; }, Adamax},
      {"adagrad", root + DeclaredSettings{{"initial_accumulator", 0.0}, {"rate_decay", 0.0}},
       [](const Spec& rule, const Shape& shape) {
         return Slots{{"accumulator", shape, rule.Number("initial_accumulator")}};
       },
       Adagrad},
      {"adadelta",
       {Required("rho"), Required("epsilon")},
       [](const Spec&, const Shape& shape) { return Slots{{"v", shape}, {"delta", shape}}; },
       Adadelta},
      {"rmsprop",
       DeclaredSettings{Required("rho"), {"centered", false}, Optional("momentum"), {"rate_in_buffer", false}} + root,
       RmsPropSlots, RmsProp},
      {"ftrl",
       {Required("rate_power"),
        {"l1", 0.0},
        {"l2", 0.0},
        {"l2_shrinkage", 0.0},
        {"beta", 0.0},
        {"initial_accumulator", 0.0}},
       [](const Spec& rule, const Shape& shape) {
         return Slots{{"accumulator", shape, rule.Number("initial_accumulator")}, {"linear", shape}};
       },
       Ftrl},
      {"proximal",
       {{"l1", 0.0}, {"l2", 0.0}, Optional("initial_accumulator")},
       [](const Spec& rule, const Shape& shape) {
         if (!rule.Has("initial_accumulator")) return Slots{};
         return Slots{{"accumulator", shape, rule.Number("initial_accumulator")}};
       },
       Proximal},
      {"dual_averaging",
       {{"l1", 0.0}, {"l2", 0.0}, {"initial_accumulator", 0.1}},
       [](const Spec& rule, const Shape& shape) {
         return Slots{{"sum", shape}, {"accumulator", shape, rule.Number("initial_accumulator")}};
       },
       DualAveraging},
      {"lion", betas, OneMomentum, Lion},
      {"adafactor",
       {Required("beta2_decay"),
        Required("epsilon1"),
        {"epsilon2", 0.0},
        Required("clip_threshold"),
        OneOf("epsilon_at", {"square", "floor"}),
        {"absolute_rate", false},
        {"uncapped", false},
        Optional("least_factored"),
        {"weight_decay", 0.0},
        {"plain_decay", false}},
       AdafactorSlots,
       Adafactor},
      {"muon",
       {Required("momentum"),
        {"nesterov", false},
        InRange(Required<int64_t>("iterations"), 0, limits::kMuonIterations),
        Required("a"),
        Required("b"),
        Required("c"),
        Optional("rms_rate"),
        Optional("least_aspect"),
        {"averaged", false},
        {"bfloat16", false},
        {"epsilon", 0.0}},
       OneMomentum,
       Muon,
       /*only_matrices=*/true},
      {"averaged_sgd",
       {Required("lambda"), Required("power"), Required("start"), Required("initial_rate")},
       AveragedSgdSlots,
       AveragedSgd},
      {"rprop",
       {Required("shrink"), Required("grow"), Required("min"), Required("max"), Required("initial_rate")},
       [](const Spec& rule, const Shape& shape) {
         return Slots{{"previous", shape}, {"step_size", shape, rule.Number("initial_rate")}};
       },
       Rprop},
      // Its formula is an ONNX function, which only a graph can hold.
      {kCustomRule,
       {Required<std::string>("name"), Required<std::string>("slots"), Required<std::string>("function"),
        Optional<std::string>(kSharedState), Optional<std::string>(kSharedMeasure),
        Optional<std::string>(kSharedAdvance)},
       [](const Spec& rule, const Shape& shape) { return DeclaredTensors(rule.Text("slots"), shape); },
       [](RuleCall&) { Refuse(Unsupported("a custom update rule runs only in a graph")); }},
      {kTracedRule,
       {Required<std::string>("name"), Required<std::string>("slots"), Required<std::string>(kSharedState),
        Optional<std::string>("function"), Optional("beta1"), Optional("momentum"), Optional<bool>(kTakesNaN)},
       TracedSlots,
       [](RuleCall&) { Refuse(Unsupported("a traced update rule runs only in a graph")); }},
      {"schedule_free_adam",
       over_root + DeclaredSettings{Optional("warmup_steps"), OneOf("x_from", {"old_z", "new_z"})},
       [](const Spec&, const Shape& shape) { return Slots{{"z", shape, 0, /*starts_as_weight=*/true}, {"v", shape}}; },
       ScheduleFreeAdam},
      {"schedule_free",
       {Required("beta1"),
        OneOf("scaling", {"adam", "radam", "none"}),
        {"beta2", 0.999},
        {"epsilon", 1e-8},
        Optional("warmup_steps"),
        {"weight_decay", 0.0},
        {"count_power", 0.0},
        {"rate_power", 2.0},
        {"silent_start", false}},
       ScheduleFreeSlots,
       ScheduleFree},
  };
  return rules;
}

bool SlotSpec::Fits(const Tensor& tensor) const {
  return (dtype == DType::kUnknown ? IsFloat(tensor.dtype()) : tensor.dtype() == dtype) &&
         std::ranges::equal(shape, tensor.shape(), [](int64_t own, int64_t other) { return own < 0 || own == other; });
}

Tensor SlotSpec::Fresh(const Tensor& weight) const {
  if (!IsStatic(shape))
    Refuse(Invalid("the update rule leaves the shape of '", name,
                   "' open, so it cannot start by itself. Give that tensor."));
  const DType type = dtype != DType::kUnknown                   ? dtype
                     : shape.empty() && !weight.shape().empty() ? DType::kFloat32
                                                                : weight.dtype();
  return starts_as_weight ? weight.Cast(type) : Tensor::Filled(type, shape, initial);
}

void ApplyRule(RuleCall& call) { FindEntry(Rules(), call.settings->kind)->update(call); }

double NadamProduct(const Spec& rule, int64_t count) {
  double product = 1;
  for (int64_t t = 1; t <= count && product > 1e-45; ++t) {
    product *=
        rule.Number("beta1") * (1 - 0.5 * std::pow(0.96, rule.Number("momentum_decay") * static_cast<double>(t)));
  }
  return product;
}

}  // namespace onnx_resume
