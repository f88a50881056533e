#include "optimizers/schedules.h"

#include <numbers>

#include "optimizers/program.h"
#include "optimizers/support/registry.h"

namespace onnx_resume {
namespace {

Value HalfCosine(Value fraction) { return 0.5 * (1 + Cos(std::numbers::pi * fraction)); }

// From `low` at 0 to `high` at 1.
Value Mix(Operand low, Operand high, Value fraction) { return (high - low) * fraction + low; }

Value Periods(const BoundSpec& s, Value count) {
  const Value periods = ToFloat(count) / s["steps"];
  return s->Flag("staircase") ? Floor(periods) : periods;
}

Value Exponential(const BoundSpec& s, Value rate, Value count) { return rate * Pow(s["factor"], Periods(s, count)); }

Value InverseTime(const BoundSpec& s, Value rate, Value count) { return rate / (1 + s["factor"] * Periods(s, count)); }

Value Piecewise(const BoundSpec& s, Value rate, Value count) {
  const std::vector<double> boundaries = s->Numbers("boundaries");
  const std::vector<double> values = s->Numbers("values");
  for (size_t i = 0; i < std::min(boundaries.size(), values.size()); ++i) {
    rate = Where(Greater(count, boundaries[i]), values[i], rate);
  }
  return rate;
}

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
  static const std::vector<ScheduleEntry> schedules = {
      {"exponential", "`L * factor^p`, where `p = n/steps`, floored if `staircase`", Exponential},
      {"inverse_time", "`L / (1 + factor*p)`, with the same `p`", InverseTime},
      {"piecewise", "`L` up to the first of `boundaries`; `values[i]` once `n > boundaries[i]`", Piecewise},
      {"polynomial", "From `L` to `end` as `(1 - n/steps)^power`; with `cycle`, over the next multiple of `steps`",
       Polynomial},
      {"cosine",
       "Half a cosine from `L` to `alpha*L` over `steps`, after a line to `warmup_target` over `warmup_steps`", Cosine},
      {"cosine_restarts",
       "Half cosines from `L` to `alpha*L`; each is `period_factor` as long and `peak_factor` as high", CosineRestarts},
      {"warmup_linear", "In `n + 1`: a line from 0 to `L` over `warmup_share` of `steps`, then a line to `end`",
       WarmupLinear},
  };
  return schedules;
}

Value ApplySchedules(const Scheduled& scheduled, const std::string& name, Value count) {
  Value value = count.algebra().Hyperparameter(name, scheduled.base);
  for (size_t i = 0; i < scheduled.schedules.size(); ++i) {
    const Spec& schedule = scheduled.schedules[i];
    value = FindEntry(Schedules(), schedule.kind)
                ->apply(BoundSpec::Of(count.algebra(), ScheduleName(name, i), schedule), value, count);
  }
  return value;
}

double ValueAt(const Scheduled& scheduled, int64_t count) {
  Program program;
  const Value value = ApplySchedules(scheduled, "", program.Constant(static_cast<double>(count), DType::kInt64));
  return program.ConstantOf(value).value_or(0);
}

}  // namespace onnx_resume
