#include "optimizers/schedules.h"

#include <cmath>
#include <numbers>

#include "base/limits.h"
#include "base/registry.h"
#include "optimizers/formula.h"
#include "optimizers/program.h"

namespace onnx_resume {
namespace {

Value HalfCosine(Value fraction) { return 0.5 * (1 + Cos(std::numbers::pi * fraction)); }

// From `low` at 0 to `high` at 1.
Value Mix(Operand low, Operand high, Value fraction) { return (high - low) * fraction + low; }

// Float32 cannot count beyond 2^24, and a compiler may turn its division into a product.
bool IsCountedInIntegers(const BoundSpec& s) {
  const double steps = s->Number("steps");
  return steps >= 1 && steps <= 0x1p24 && steps == std::floor(steps);
}

Value Periods(const BoundSpec& s, Value count) {
  if (!s->Flag("staircase")) return ToFloat(count) / s["steps"];
  if (s->Flag("by_reciprocal")) return Floor(ToFloat(count) * (1 / s["steps"]));
  return IsCountedInIntegers(s) ? ToFloat(count / Cast(s["steps"], DType::kInt64)) : Floor(ToFloat(count) / s["steps"]);
}

Value Piecewise(const BoundSpec& s, Value rate, Value count) {
  const std::vector<double> boundaries = s->Numbers("boundaries");
  const std::vector<double> values = s->Numbers("values");
  for (size_t i = 0; i < std::min(boundaries.size(), values.size()); ++i) {
    rate = Where(Greater(count, boundaries[i]), values[i], rate);
  }
  return rate;
}

Value Exponential(const BoundSpec& s, Value rate, Value count) {
  if (!s->Flag("double_scalars")) return rate * Pow(s["factor"], Periods(s, count));
  return rate * ToFloat(Pow(ToDouble(s["factor"]), ToDouble(Periods(s, count))));
}

Value Stairs(const BoundSpec& s, Value rate, Value count) {
  return rate * Piecewise(s, count.algebra().Constant(1, DType::kFloat32), count);
}

// How much of the way is left, from 1 to 0.
Value Remaining(const BoundSpec& s, Value done) {
  const std::string shape = s->Text("shape");
  if (shape == "cosine") return HalfCosine(s->Has("half_waves") ? done * s["half_waves"] : done);
  if (shape == "square_root") return 1 - Sqrt(done);
  if (shape != "restarts") return s->Has("power") ? Pow(1 - done, s["power"]) : 1 - done;
  return Where(Less(done, 1), HalfCosine(done * s["half_waves"] - Floor(done * s["half_waves"] + 1e-6)), 0);
}

Value Ramp(const BoundSpec& s, Value rate, Value count) {
  const Value done = (ToFloat(count) + s["lead"]) / s["steps"];
  return rate * Mix(s["to"], s["from"], Remaining(s, s->Flag("endless") ? done : Min(done, 1)));
}

// Counted in integers, since a restart that came a step late would be a large error.
Value WarmRestarts(const BoundSpec& s, Value rate, Value count) {
  constexpr double kLongestRun = 0x1p40;
  const auto growth = static_cast<double>(s->Integer("growth"));
  auto length = static_cast<double>(std::max<int64_t>(s->Integer("period"), 1));
  Value done = ToFloat(growth > 1 ? count : Mod(count, length)) / length;
  for (double begin = length; growth > 1 && begin < kLongestRun; begin += length) {
    length *= growth;
    done = Where(Less(count, begin), done, ToFloat(count - begin) / length);
  }
  return rate * Mix(s["to"], 1, HalfCosine(done));
}

Value Cyclic(const BoundSpec& s, Value rate, Value count) {
  const Value n = ToFloat(count);
  const Value length = IsCountedInIntegers(s) ? Cast(s["steps"], DType::kInt64) : Value();
  const Value cycles = length ? ToFloat(count / length) : Floor(n / s["steps"]);
  const Value done = (length ? ToFloat(Mod(count, length)) : n - cycles * s["steps"]) / s["steps"];
  const Value height = Where(LessOrEqual(done, s["rising"]), done / s["rising"], (1 - done) / (1 - s["rising"]));
  const Value fading = ToFloat(Pow(ToDouble(s["factor"]), ToDouble(s->Flag("fades_each_step") ? n : cycles)));
  return Mix(rate, s["peak"], height * fading);
}

Value Table(const BoundSpec& s, Value rate, Value count) {
  const std::vector<double> values = s->Numbers("values");
  return rate * count.algebra().Lookup(values, Clamp(count, 0, static_cast<double>(values.size()) - 1));
}

Value ApplyWithinRange(const BoundSpec& s, Value rate, Value count) {
  const auto start = static_cast<double>(s->Integer("start"));
  Value value = FindEntry(Schedules(), s->kind)->apply(s, rate, start == 0 ? count : count - start);
  if (start > 0) value = Where(Less(count, start), rate, value);
  return s->Has("stop") ? Where(Less(count, static_cast<double>(s->Integer("stop"))), value, rate) : value;
}

Value InverseTime(const BoundSpec& s, Value rate, Value count) { return rate / (1 + s["factor"] * Periods(s, count)); }

Value Polynomial(const BoundSpec& s, Value rate, Value count) {
  const Value n = ToFloat(count);
  const Value done =
      s->Flag("cycle") ? n / (s["steps"] * Max(1, Ceil(n / s["steps"]))) : Min(n, s["steps"]) / s["steps"];
  return Mix(s["end"], rate, Pow(1 - done, s["power"]));
}

Value Cosine(const BoundSpec& s, Value rate, Value count) {
  const Value n = ToFloat(count);
  const auto decayed = [&](Value from, Value steps) {
    return from * Mix(s["alpha"], 1, HalfCosine(Min(steps, s["steps"]) / s["steps"]));
  };
  if (!s->Has("warmup_target")) return decayed(rate, n);
  const Value warmup = s["warmup_steps"];
  return Where(Less(n, warmup), Mix(rate, s["warmup_target"], n / warmup), decayed(s["warmup_target"], n - warmup));
}

Value CosineRestarts(const BoundSpec& s, Value rate, Value count) {
  const Value periods = ToFloat(count) / s["steps"];
  const Value growth = s["period_factor"];
  const Value even = Equal(growth, 1);
  const Value cycle = Floor(Where(even, periods, Log(1 - periods * (1 - growth)) / Log(growth)));
  const Value length = Pow(growth, cycle);
  const Value fraction = (periods - Where(even, cycle, (1 - length) / (1 - growth))) / length;
  return rate * Mix(s["alpha"], 1, Pow(s["peak_factor"], cycle) * HalfCosine(fraction));
}

Value WarmupLinear(const BoundSpec& s, Value rate, Value count) {
  const Value t = ToFloat(count + 1);
  const Value warmup = s["steps"] * s["warmup_share"];
  const Value rest = Max(s["steps"] - warmup, 1);
  return Where(LessOrEqual(t, warmup), rate * (t / warmup), Mix(rate, s["end"], Min(t - warmup, rest) / rest));
}

}  // namespace

const std::vector<ScheduleEntry>& Schedules() {
  using List = std::vector<double>;
  static const DeclaredSettings periods = {
      Required("steps"), Required("factor"), {"staircase", false}, {"by_reciprocal", false}};
  static const DeclaredSettings pieces = {Required<List>("boundaries"), Required<List>("values")};
  static const std::vector<ScheduleEntry> schedules = {
      {"exponential", "`L * factor^p`, where `p = n/steps`, floored if `staircase`",
       periods + DeclaredSettings{{"double_scalars", false}}, Exponential},
      {"inverse_time", "`L / (1 + factor*p)`, with the same `p`", periods, InverseTime},
      {"piecewise", "`L` up to the first of `boundaries`; `values[i]` once `n > boundaries[i]`", pieces, Piecewise},
      {"polynomial",
       "From `L` to `end` as `(1 - n/steps)^power`; with `cycle`, over the next multiple of `steps`",
       {Required("steps"), {"end", 0.0}, Required("power"), {"cycle", false}},
       Polynomial},
      {"cosine",
       "Half a cosine from `L` to `alpha*L` over `steps`, after a line to `warmup_target` over `warmup_steps`",
       {Required("steps"), {"alpha", 0.0}, Optional("warmup_target"), {"warmup_steps", 0.0}},
       Cosine},
      {"cosine_restarts",
       "Half cosines from `L` to `alpha*L`; each is `period_factor` as long and `peak_factor` as high",
       {Required("steps"), Required("period_factor"), Required("peak_factor"), {"alpha", 0.0}},
       CosineRestarts},
      {"warmup_linear",
       "In `n + 1`: a line from 0 to `L` over `warmup_share` of `steps`, then a line to `end`",
       {Required("steps"), Required("warmup_share"), {"end", 0.0}},
       WarmupLinear},
      {"stairs", "`L` times 1, or `values[i]` once `n > boundaries[i]`", pieces, Stairs},
      {"ramp",
       "`L` times a factor that goes `from` one number `to` another over `steps`, as a line, a `power` or another "
       "`shape`",
       {Required("steps"),
        Required("from"),
        Required("to"),
        OneOf("shape", {"line", "cosine", "square_root", "restarts"}),
        {"power", 1.0},
        {"half_waves", 1.0},
        {"lead", 0.0},
        {"endless", false}},
       Ramp},
      {"warm_restarts",
       "Half cosines from `L` to `to*L`; the first lasts `period`, and each next `growth` times as long",
       {Required<int64_t>("period"), Required<int64_t>("growth"), {"to", 0.0}},
       WarmRestarts},
      {"cyclic",
       "Triangles of `steps` from `L` to `peak`, which fade by `factor` with each cycle or step",
       {Required("steps"), Required("rising"), Required("peak"), Required("factor"), {"fades_each_step", false}},
       Cyclic},
      {"table",
       "`L * values[n]`, and the last of them from there on",
       {InRange(Required<List>("values"), 1, limits::kCount)},
       Table},
      {"formula",
       "`L` times a function of `n` that was traced from code, in [`terms`](../optimizers/formula.h)",
       {Required<std::string>("terms")},
       [](const BoundSpec& s, Value rate, Value count) {
         return rate * ToFloat(EvaluateFormula(s->Text("terms"), count));
       }},
      {"inverse_sqrt",
       "`L / sqrt(1 + n/steps)`",
       {Required("steps")},
       [](const BoundSpec& s, Value rate, Value count) { return rate / Sqrt(1 + ToFloat(count) / s["steps"]); }},
  };
  return schedules;
}

DeclaredSettings ScheduleRange() { return {{"start", int64_t{0}}, Optional<int64_t>("stop")}; }

Value ApplySchedules(const Scheduled& scheduled, const std::string& name, Value count) {
  Value value = count.algebra().Hyperparameter(name, scheduled.base);
  for (size_t i = 0; i < scheduled.schedules.size(); ++i) {
    value =
        ApplyWithinRange(BoundSpec::Of(count.algebra(), ScheduleName(name, i), scheduled.schedules[i]), value, count);
  }
  return value;
}

Scheduled UnderXla(Scheduled scheduled) {
  for (Spec& spec : scheduled.schedules) {
    if (!spec.Is("staircase", true)) continue;
    const auto steps = static_cast<float>(spec.Number("steps"));
    // Later stairs than these are too small to matter.
    for (int stair = 1; stair <= 1000 && steps >= 1; ++stair) {
      const float count = std::ceil(static_cast<float>(stair) * steps);
      if (std::floor(count * (1 / steps)) != std::floor(count / steps)) spec.settings["by_reciprocal"] = true;
    }
  }
  return scheduled;
}

double ValueAt(const Scheduled& scheduled, int64_t count) {
  Program program;
  const Value value = ApplySchedules(scheduled, "", program.Constant(static_cast<double>(count), DType::kInt64));
  return program.ConstantOf(value).value_or(0);
}

}  // namespace onnx_resume
