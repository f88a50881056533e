// MMEngine's parameter schedulers. Each acts within a range of epochs or batches, on whatever value it finds.
#include <absl/strings/numbers.h>

#include <cmath>
#include <numbers>
#include <set>

#include "converters/config/config.h"
#include "converters/torch/libraries/libraries.h"
#include "converters/torch/optimizer/schedulers.h"
#include "optimizers/formula_recorder.h"

namespace onnx_resume::torch {
namespace {

constexpr int64_t kEndless = 1'000'000'000;  // MMEngine's own.
constexpr int64_t kLongestOverlap = 200'000;

// One scheduler on one group. Its step k takes the value v to floor + (v - floor) * shape(k) / shape(k - 1).
struct Mover {
  int64_t period;  // The batches between two steps.
  int64_t begin;
  int64_t end;
  std::function<Value(Value k)> shape = {};
  double floor = 0;
  bool sets = false;  // The value is shape(k) itself.
  std::optional<int64_t> last_known = {};

  int64_t first_batch() const { return WholeSteps(static_cast<double>(begin) * static_cast<double>(period)); }
  int64_t end_batch() const {
    return end >= kEndless ? INT64_MAX : WholeSteps(static_cast<double>(end) * static_cast<double>(period));
  }
  Value At(Value batch) const { return shape(Floor(batch / static_cast<double>(period)) - static_cast<double>(begin)); }
  double At(int64_t batch) const {
    FormulaRecorder numbers;
    if (batch < first_batch()) return 1;
    return numbers.ConstantOf(At(numbers.Constant(static_cast<double>(batch), DType::kFloat64))).value_or(NAN);
  }
};

Value HalfWave(Value done) { return (1 + Cos(std::numbers::pi * done)) / 2; }
Value Like(Value k, double number) { return k.algebra().Constant(number, DType::kFloat64); }

std::function<Value(Value)> MilestoneShape(const Json& milestones, double gamma) {
  return [=](Value k) {
    Value factor = Like(k, 1);
    for (const auto& [text, count] : milestones.items()) {
      double milestone = -1;
      if (!absl::SimpleAtod(text, &milestone) || milestone < 0 || milestone != std::floor(milestone)) continue;
      factor = factor * Where(Less(k, milestone), 1, Like(k, std::pow(gamma, count.get<double>())));
    }
    return factor;
  };
}

std::function<Value(Value)> OneCycleShape(const Json& phases, bool is_linear, const Json& group) {
  return [=](Value k) {
    Value rate = Like(k, 0);
    double begin = 0;
    for (const Json& phase : phases) {
      const double end = phase.at("end_step");
      const double from = group.at(phase.at("start_lr").get<std::string>());
      const double to = group.at(phase.at("end_lr").get<std::string>());
      const Value done = (k - begin) / (end - begin);
      const Value own = to + (from - to) * (is_linear ? 1 - done : HalfWave(done));
      rate = &phase == &phases[0] ? own : Where(Greater(k, begin), own, rate);
      begin = end;
    }
    return rate;
  };
}

std::function<Value(Value)> RestartShape(Config& c, double base, double least) {
  return [periods = c.Numbers("periods"), weights = c.Numbers("restart_weights"), base, least](Value k) {
    Value rate = Like(k, base);
    double begin = 0;
    for (size_t i = 0; i < std::min(periods.size(), weights.size()); begin += periods[i++]) {
      const Value done = Min(k - begin, periods[i] - 1) / periods[i];
      rate = Where(Less(k, begin), rate, least + (base * weights[i] - least) * HalfWave(done));
    }
    return rate;
  };
}

Mover MoverOf(const Json& state, const Json& group, double base, int64_t period) {
  Config c(state);
  Mover mover{period, WholeSteps(c.Number("begin")), WholeSteps(c.Number("end"))};
  if (mover.begin < 0) Refuse(Unsupported("one begins before step 0."));
  c.Ignore(
      {"param_name", "by_epoch", "base_values", "last_step", "_global_step", "verbose", "_last_value", "use_betas"});
  const double least = c.Has("eta_min_ratio") ? base * c.Number("eta_min_ratio") : c.Number("eta_min", 0);
  const double steps = c.Number("total_iters", 0);
  if (c.Has("start_factor")) {
    mover.shape = [from = c.Number("start_factor"), to = c.Number("end_factor"), steps](Value k) {
      return from + (to - from) * k / std::max(steps, 1.0);
    };
  } else if (c.Has("factor") && c.Has("total_iters")) {
    mover.shape = [factor = c.Number("factor"), steps](Value k) {
      return Where(Less(k, std::max(steps, 1.0)), factor, Like(k, 1));
    };
  } else if (c.Has("power")) {
    mover.shape = [power = c.Number("power"), steps](Value k) { return Pow(1 - k / std::max(steps, 1.0), power); };
    mover.floor = least;
  } else if (c.Has("T_max")) {
    mover.shape = [length = c.Number("T_max")](Value k) { return HalfWave(k / length); };
    mover.floor = least;
    // From its lowest point it rises by another formula.
    const int64_t lowest = mover.begin + WholeSteps(c.Number("T_max"));
    if (lowest + 1 < mover.end) mover.last_known = lowest;
  } else if (c.Has("milestones")) {
    mover.shape = MilestoneShape(c.Get("milestones"), c.Number("gamma"));
  } else if (c.Has("gamma")) {
    mover.shape = [gamma = c.Number("gamma"), size = c.Number("step_size", 1)](Value k) {
      return Pow(gamma, Floor(k / size));
    };
  } else if (c.Has("_schedule_phases")) {
    c.Ignore({"eta_max", "div_factor", "final_div_factor"});
    mover.shape = OneCycleShape(c.Get("_schedule_phases"), c.Text("anneal_func").ends_with("linear"), group);
    mover.sets = true;
    if (const int64_t last = mover.begin + c.Int("total_steps"); last + 1 < mover.end) mover.last_known = last;
  } else if (c.Has("periods")) {
    c.Ignore({"cumulative_periods"});
    mover.shape = RestartShape(c, base, least);
    mover.sets = true;
  } else {
    Refuse(Unsupported("one waits for metrics, or is of a class that is not supported."));
  }
  c.Finish();
  return mover;
}

// The curve of one group, in pieces within which the same schedulers act.
class PiecewiseCurve {
 public:
  PiecewiseCurve(double base, int64_t now) : curve_{base}, value_(base), now_(now) {}

  Scheduled Of(const std::vector<Mover>& movers) && {
    std::set<int64_t> edges = {0, INT64_MAX};
    for (const Mover& mover : movers) {
      edges.insert({mover.first_batch(), mover.end_batch()});
      if (!mover.last_known) continue;
      const int64_t unknown =
          WholeSteps(static_cast<double>(*mover.last_known + 1) * static_cast<double>(mover.period));
      curve_.known_before = std::min(unknown, curve_.known_before.value_or(INT64_MAX));
    }
    const int64_t horizon = curve_.known_before.value_or(INT64_MAX);
    if (now_ > horizon) Refuse(Unsupported("one has gone on past its last step."));
    edges.insert(horizon);
    for (auto begin = edges.begin(); *begin < horizon; ++begin) {
      std::vector<const Mover*> acting;
      for (const Mover& mover : movers) {
        if (mover.first_batch() <= *begin && *begin < mover.end_batch()) acting.push_back(&mover);
      }
      const bool commute = std::ranges::all_of(acting, [&](const Mover* each) {
        return acting.size() == 1 || (!each->sets && each->floor == acting[0]->floor);
      });
      const int64_t end = *std::next(begin);
      Spec piece = commute ? Formula(acting, *begin, end) : Table(acting, *begin, end);
      curve_.schedules.push_back(Confined(std::move(piece), *begin, end < horizon ? std::optional(end) : std::nullopt));
    }
    return std::move(curve_);
  }

 private:
  Spec Formula(const std::vector<const Mover*>& acting, int64_t begin, int64_t end) {
    const auto value_at = [&](Value batch) {
      if (!acting.empty() && acting[0]->sets) return acting[0]->At(batch);
      const double floor = acting.empty() ? 0 : acting[0]->floor;
      Value above = Like(batch, value_ - floor);
      for (const Mover* mover : acting) {
        // Where it has reached its floor, it stays there.
        if (const double before = mover->At(begin - 1); before != 0) above = above * (mover->At(batch) / before);
      }
      return floor + above;
    };
    FormulaRecorder formula;
    const Value batch = formula.Count() + static_cast<double>(begin);
    const Value last = formula.Constant(static_cast<double>(std::min(end, limits::kCount) - 1), DType::kFloat64);
    const Spec piece = formula.AsSchedule(value_at(batch) / curve_.base);
    value_ = formula.ConstantOf(value_at(last)).value_or(NAN);
    return piece;
  }

  // Schedulers with different floors have no common formula, as in a warm-up that overlaps a cosine.
  Spec Table(const std::vector<const Mover*>& acting, int64_t begin, int64_t end) {
    if (end - begin > kLongestOverlap || std::ranges::any_of(acting, &Mover::sets))
      Refuse(Unsupported("two of them act at once, in a way that has no formula."));
    std::vector<double> values;
    for (int64_t batch = begin; batch < end; ++batch) {
      // After a batch come the schedulers that count batches, and then those that count epochs.
      for (const bool by_epoch : {false, true}) {
        for (const Mover* mover : acting) {
          const bool has_turn = batch == 0 ? !by_epoch : (mover->period > 1) == by_epoch && batch % mover->period == 0;
          if (has_turn) value_ = mover->floor + (value_ - mover->floor) * mover->At(batch) / mover->At(batch - 1);
        }
      }
      values.push_back(value_ / curve_.base);
    }
    // What is past is only drawn.
    if (end <= now_) return Ramp(values.front(), values.back(), static_cast<double>(end - begin - 1));
    return {"table", {{"values", values}}};
  }

  Scheduled curve_;
  double value_;  // Just before the next piece.
  int64_t now_;
};

// A state does not name its class, but has keys that only that class has among those after it.
std::string MMEngineCallText(const Json& state) {
  static const std::vector<std::pair<const char*, const char*>> classes = {
      {"start_factor", "LinearLR"},   {"factor", "ConstantLR"},           {"power", "PolyLR"},
      {"T_max", "CosineAnnealingLR"}, {"milestones", "MultiStepLR"},      {"step_size", "StepLR"},
      {"gamma", "ExponentialLR"},     {"_schedule_phases", "OneCycleLR"}, {"periods", "CosineRestartLR"}};
  const auto type = std::ranges::find_if(classes, [&](const auto& each) { return state.contains(each.first); });
  Json kwargs = state;
  for (const auto& [key, value] : state.items()) {
    if (key.starts_with('_') || value.is_null()) kwargs.erase(key);
  }
  for (const char* key : {"param_name", "base_values", "last_step", "verbose", "total_iters", "cumulative_periods"})
    kwargs.erase(key);
  return CallText({{"name", type == classes.end() ? "a custom scheduler" : type->second}, {"kwargs", kwargs}});
}

LibrarySchedule ScheduleOfRunner(const Json& states, int64_t batches, std::optional<int64_t> length,
                                 int64_t accumulated, const ScheduleQuery& q) {
  if (q.options.steps_per_epoch)
    length = WholeSteps(static_cast<double>(*q.options.steps_per_epoch) * static_cast<double>(accumulated));
  // An update has the rate of its last batch.
  LibrarySchedule schedule{.clock = {.counts_batches = true, .offset = accumulated - 1, .stride = accumulated}};
  const auto period_of = [&](const Json& state) { return state.at("by_epoch") == true ? length.value_or(0) : 1; };
  for (const Json& state : states) {
    if (period_of(state) == 0) {
      q.run.Ask(QuestionOnEpochLength());
      return {};
    }
    const std::string setting = TextMember(state, "param_name");
    if (setting != "lr" && setting != "momentum") Refuse(Unsupported("one moves '", setting, "'."));
    if (state.at("_global_step") != batches / period_of(state))
      Refuse(Unsupported("one has taken ", DumpJson(state["_global_step"]), " steps in ", batches, " batches."));
  }
  // A scaler skips a few updates.
  const int64_t missing = batches / accumulated - q.updates.value_or(batches / accumulated);
  if (batches % accumulated != 0 || missing < 0 || missing > 20 + batches / 100 || (missing > 0 && !q.run.loss_scale))
    Refuse(Unsupported("the loop has seen ", batches, " batches, which are not those of its updates."));
  q.run.step = batches / accumulated;
  // Where several have acted at once, the curve only outlines the past.
  schedule.origin.known_from = states.size() > 1 && !q.options.fresh_optimizer ? q.run.step : 0;
  for (std::string& text = schedule.origin.call; const Json& state : states) {
    if (state["param_name"] == "lr") absl::StrAppend(&text, text.empty() ? "" : ", ", MMEngineCallText(state));
  }
  for (const std::string setting : {"lr", "momentum"}) {
    for (const Json& group : q.groups) {
      const double base = group.value("initial_" + setting, group.value(setting, 0.0));
      std::vector<Mover> movers;
      for (const Json& state : states) {
        if (state["param_name"] == setting) movers.push_back(MoverOf(state, group, base, period_of(state)));
      }
      if (movers.empty() && setting != "lr") continue;
      const int64_t now = q.options.fresh_optimizer ? 0 : batches;
      Scheduled curve = movers.empty() || base == 0 ? Scheduled{base} : PiecewiseCurve(base, now).Of(movers);
      if (setting != "lr" && !IsAt(curve, batches, group.at(setting)))
        Refuse(Unsupported("the saved momentum differs from what the schedulers give."));
      (setting == "lr" ? schedule.rates : schedule.momenta).push_back(std::move(curve));
    }
  }
  if (!AreAt(schedule.rates, batches, q.groups)) RefuseOtherRate(schedule.rates, batches, q.groups);
  return schedule;
}

}  // namespace

LibraryScheduler MMEngineScheduler(Json states, int64_t batches, std::optional<int64_t> epoch_length,
                                   int64_t accumulated) {
  return [=, saved = std::move(states)](const ScheduleQuery& q) {
    return ScheduleOfRunner(saved, batches, epoch_length, accumulated, q);
  };
}

}  // namespace onnx_resume::torch
