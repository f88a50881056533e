// The schedulers that a DeepSpeed config names. After n updates, their own `last_batch_iteration` is n - 1.
#include <cmath>
#include <numbers>

#include "converters/config/config.h"
#include "converters/torch/libraries/libraries.h"
#include "optimizers/formula_recorder.h"
#include "optimizers/schedules.h"

namespace onnx_resume::torch {
namespace {

// A number, or a list with one for each group.
double OfGroup(Config& c, const char* key, size_t group, std::optional<double> fallback) {
  return c.Get(key).is_array() ? c.Get(key).at(group).get<double>() : c.Number(key, fallback);
}

double WarmupSteps(Config& c) { return std::max(c.Number("warmup_num_steps", 1000), 2.0); }

// From 0 to 1, and then `later`. `last` is the scheduler's count.
Value WarmedUp(Config& c, Value last, Operand later, double least = 0) {
  const double steps = WarmupSteps(c);
  const Value since = Max(last, 0);
  const Value rising = c.Text("warmup_type") == "linear" ? since / steps : Log(since + 1) / std::log(steps);
  return Where(Less(last, steps), least + (1 - least) * rising, later);
}

Scheduled WarmupRate(Config& c, bool decays, size_t group, std::optional<double> usual) {
  const double low = OfGroup(c, "warmup_min_lr", group, 0);
  const double high = OfGroup(c, "warmup_max_lr", group, usual);
  return ScheduledBy(high, [&](Value n) {
    if (!decays) return low + (high - low) * WarmedUp(c, n - 1, 1);
    const double total = c.Number("total_num_steps");
    return low + (high - low) * WarmedUp(c, n - 1, Max((total - (n - 1)) / std::max(total - WarmupSteps(c), 1.0), 0));
  });
}

// Each group starts from its own rate, which only the present one shows.
Scheduled WarmupCosineRate(Config& c, int64_t position, double present, std::optional<double> usual) {
  const double total = c.Number("total_num_steps");
  Scheduled rate = ScheduledBy(1, [&](Value n) {
    const Value done = (n - WarmupSteps(c)) / std::max(total - WarmupSteps(c), 1.0);
    const double least = c.Number("cos_min_ratio", 1e-4);
    const Value falling = least + (1 - least) * (1 + Cos(std::numbers::pi * done)) / 2;
    return Where(Less(n, 1), 0, WarmedUp(c, n - 1, Max(falling, 0), c.Number("warmup_min_ratio", 0)));
  });
  const double share = ValueAt(rate, position);
  rate.base = usual.value_or(0);
  if (share > 1e-3 && !IsAt(rate, position, present)) rate.base = present / share;
  if (rate.base == 0) Refuse(Unsupported("nothing shows its peak."));
  // Versions differ on whether it rises again.
  rate.known_before = WholeSteps(total) + 1;
  return rate;
}

// From `rest` to `peak` and back. After that, `later` takes the number of decay steps.
Scheduled OneCycleCurve(Config& c, double rest, double peak, absl::FunctionRef<Value(Value)> later) {
  c.RequireOff({"cycle_first_stair_count", "cycle_second_stair_count"});
  const double first = c.Number("cycle_first_step_size", 2000);
  const double total = first + c.Number("cycle_second_step_size", first);
  const double decay_steps = c.Number("decay_step_size", 0);
  return ScheduledBy(std::max(rest, peak), [&](Value n) {
    const Value done = Mod(n, total);
    const Value height = Where(LessOrEqual(done, first), done / first, (total - done) / (total - first));
    const Value beyond = (n - total) * (decay_steps == 0 ? 0 : 1 / decay_steps);
    return Where(LessOrEqual(n, total), rest + (peak - rest) * height, later(beyond));
  });
}

void AddOneCycle(Config& c, size_t group, const Json& options, LibrarySchedule& schedule) {
  const double low = OfGroup(c, "cycle_min_lr", group, {});
  schedule.rates.push_back(OneCycleCurve(c, low, OfGroup(c, "cycle_max_lr", group, {}), [&](Value decays) {
    return low / (1 + c.Number("decay_lr_rate", 0) * decays);
  }));
  const double high = OfGroup(c, "cycle_max_mom", group, 0.9);
  const Scheduled momentum = OneCycleCurve(c, high, OfGroup(c, "cycle_min_mom", group, 0.8), [&](Value decays) {
    return high * (1 + c.Number("decay_mom_rate", 0) * decays);
  });
  if (c.Flag("cycle_momentum", true) && options.contains("betas")) schedule.momenta.push_back(momentum);
}

LibrarySchedule ScheduleOfConfig(const Json& config, int64_t position, const Json& rate, const ScheduleQuery& q) {
  const std::string type = TextMember(config, "type");
  const std::optional<double> usual = rate.is_number() ? std::optional(rate.get<double>()) : std::nullopt;
  Config c(Member(config, "params"));
  c.Ignore({"last_batch_iteration"});
  // A step that overflows is skipped by the scheduler too.
  LibrarySchedule schedule{.clock = {.offset = position - q.updates.value_or(q.run.step)}};
  schedule.origin.call = CallText({{"name", type}, {"kwargs", Member(config, "params")}});
  for (size_t i = 0; i < q.groups.size(); ++i) {
    if (type == "WarmupLR" || type == "WarmupDecayLR") {
      schedule.rates.push_back(WarmupRate(c, type == "WarmupDecayLR", i, type == "WarmupLR" ? usual : 1e-3));
    } else if (type == "WarmupCosineLR") {
      schedule.rates.push_back(WarmupCosineRate(c, position, q.groups[i].at("lr"), usual));
    } else if (type == "OneCycle") {
      AddOneCycle(c, i, q.groups[i], schedule);
    } else {
      Refuse(Unsupported("it is ", type.empty() ? "not in DeepSpeed's config" : type, "."));
    }
  }
  c.Finish();
  if (!AreAt(schedule.rates, position, q.groups)) RefuseOtherRate(schedule.rates, position, q.groups);
  return schedule;
}

}  // namespace

LibraryScheduler DeepSpeedScheduler(Json config, int64_t position, Json rate) {
  return [saved = std::move(config), position, usual = std::move(rate)](const ScheduleQuery& q) {
    return ScheduleOfConfig(saved, position, usual, q);
  };
}

}  // namespace onnx_resume::torch
