#include "converters/torch/optimizer/schedulers.h"

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <cmath>

#include "base/refusal.h"
#include "optimizers/schedules.h"

namespace onnx_resume::torch {

struct SchedulerCall {
  const Json& state;
  const Json& options;
  size_t index;
  int64_t ticks;

  double Number(const char* key) const { return state.at(key).get<double>(); }
  int64_t Int(const char* key) const { return WholeSteps(Number(key)); }
  double OfGroup(const char* key) const { return state.at(key).at(index).get<double>(); }
  double Option(const Json& key) const { return options.at(key.get<std::string>()).get<double>(); }
  double base() const { return OfGroup("base_lrs"); }
  // A rate as a factor of the base.
  double Share(double rate) const {
    if (base() == 0 && rate != 0)
      Refuse(Unsupported("a group's initial learning rate is 0, and its scheduler moves it from there."));
    return rate == 0 ? 0 : rate / base();
  }
  Curve Multiplies(Spec schedule) const { return {Curve::Kind::kMultiplies, {base(), {std::move(schedule)}}}; }
};

namespace {

using C = const SchedulerCall&;
using enum Curve::Kind;

// torch compares its count with these, so a fraction, as from `0.1 * total`, gives a curve that is not the formula's.
double Whole(std::string_view key, double steps) {
  if (steps == std::floor(steps)) return steps;
  Refuse(Unsupported("'", key, "' is ", absl::StrFormat("%.17g", steps),
                     ", between two steps, where PyTorch leaves the scheduler's formula. Make it a whole number; or "
                     "keep the current learning rate with --schedule hold."));
}

// Once it is over, the present rate shows where it ended.
double TotalIters(C c) {
  const double steps = c.Number("total_iters");
  return c.Number("last_epoch") > steps ? steps : Whole("total_iters", steps);
}

Curve Exponential(C c, double steps) {
  return c.Multiplies(
      {"exponential",
       {{"steps", steps}, {"factor", c.Number("gamma")}, {"staircase", steps != 1}, {"double_scalars", true}}});
}

Curve MultiStep(C c) {
  std::map<double, double> repeats;
  for (const auto& [text, count] : c.state.at("milestones").items()) {
    double milestone = 0;
    if (!absl::SimpleAtod(text, &milestone) || std::isnan(milestone))
      Refuse(Corrupt("MultiStepLR has the milestone '", text, "', which is not a number."));
    repeats[milestone] = count.get<double>();
  }
  std::vector<double> boundaries;
  std::vector<double> values;
  for (const auto& [milestone, count] : repeats) {
    if (milestone != std::floor(milestone)) continue;  // No count ever equals it.
    boundaries.push_back(milestone - 1);
    values.push_back((values.empty() ? 1 : values.back()) * std::pow(c.Number("gamma"), count));
  }
  return c.Multiplies({"stairs", {{"boundaries", boundaries}, {"values", values}}});
}

Curve Constant(C c) {
  return c.Multiplies(
      {"stairs",
       {{"boundaries", std::vector{-1.0, TotalIters(c) - 1}}, {"values", std::vector{c.Number("factor"), 1.0}}}});
}

Curve Polynomial(C c) {
  Spec ramp = Ramp(1, 0, TotalIters(c));
  ramp.settings["power"] = c.Number("power");
  return c.Multiplies(ramp);
}

Curve Cosine(C c) {
  Spec ramp = Ramp(1, c.Share(c.Number("eta_min")), c.Number("T_max"), "cosine");
  ramp.settings["endless"] = true;
  return {kCosine, {c.base(), {ramp}}};
}

Curve WarmRestarts(C c) {
  return {kSets,
          {c.base(),
           {{"warm_restarts",
             {{"period", WholeSteps(c.Number("T_0") * static_cast<double>(c.ticks))},
              {"growth", c.Int("T_mult")},
              {"to", c.Share(c.Number("eta_min"))}}}}}};
}

bool CyclesMomentum(const Json& state) {
  const Json& flag = Member(state, "cycle_momentum");
  return flag == true || (flag.is_number() && flag != 0);
}

Curve Cyclic(C c) {
  const std::string mode = TextMember(c.state, "mode");
  // A function is saved as None, but its scale_mode may give it away.
  const std::string scale_mode = TextMember(c.state, "scale_mode");
  const bool is_usual = scale_mode.empty() || scale_mode == (mode == "exp_range" ? "iterations" : "cycle");
  if (!Member(c.state, "_scale_fn_custom").is_null() || !is_usual) return {kUnknown};
  Spec cycle{"cyclic",
             {{"steps", c.Number("total_size")},
              {"rising", c.Number("step_ratio")},
              {"peak", c.OfGroup("max_lrs")},
              {"factor", mode == "triangular2" ? 0.5
                         : mode == "exp_range" ? c.Number("gamma")
                                               : 1.0},
              {"fades_each_step", mode == "exp_range"}}};
  Curve curve{kSets, {c.base(), {cycle}}};
  if (!CyclesMomentum(c.state)) return curve;
  cycle.settings["peak"] = c.OfGroup("base_momentums");
  curve.momentum = {c.OfGroup("max_momentums"), {cycle}};
  return curve;
}

Scheduled Phases(C c, const std::string& quantity) {
  const Json& phases = c.state.at("_schedule_phases");
  // Older versions pickle the method itself.
  const bool linear =
      TextMember(c.state, "_anneal_func_type") == "linear" || TextMember(c.state, "anneal_func").ends_with("linear");
  Scheduled scheduled{c.Option(phases.at(0).at("start_" + quantity))};
  double begin = 0;
  for (const Json& phase : phases) {
    const double end = phase.at("end_step");
    const double first = std::ceil(std::max(begin, 0.0));
    const auto share = [&](const char* side) {
      return scheduled.base == 0 ? 0 : c.Option(phase.at(side + quantity)) / scheduled.base;
    };
    Spec ramp = Ramp(share("start_"), share("end_"), end - begin, linear ? "line" : "cosine");
    ramp.settings["lead"] = first - begin;
    const auto stop = &phase == &phases.back() ? std::nullopt : std::optional(WholeSteps(std::ceil(end)));
    scheduled.schedules.push_back(Confined(ramp, WholeSteps(first), stop));
    begin = end;
  }
  return scheduled;
}

Curve OneCycle(C c) {
  return {kSets, Phases(c, "lr"), CyclesMomentum(c.state) ? std::optional(Phases(c, "momentum")) : std::nullopt};
}

// It anneals from whatever rate it found, which only the present rate shows.
Curve WeightAveraging(C c) {
  const bool linear = TextMember(c.state, "_anneal_strategy") == "linear";
  const double end = c.Option("swa_lr");
  const double steps = std::max(c.Number("anneal_epochs"), 1.0);
  const double done = std::min(c.Number("last_epoch") / steps, 1.0);
  const double left = linear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  if (!c.state.contains("_anneal_strategy") && done < 1) return {kUnknown};
  const double start = done < 1 ? end + (c.Option("lr") - end) / left : end;
  return {kSets, {1, {Ramp(start, end, steps, linear ? "line" : "cosine")}}};
}

// Nothing unless it gives what the scheduler did, from `first` on.
std::optional<Scheduled> AsFormula(const std::string& terms, const Scheduled& table, int64_t first) {
  const auto count = std::ranges::count(terms, ';');
  const std::string scaled = absl::StrFormat("%s;number %.17g;div %d %d", terms, table.base, count, count + 1);
  const Scheduled formula{table.base, {{"formula", {{"terms", scaled}}}}};
  const auto follows = [&] {
    const std::vector<double> values = table.schedules[0].Numbers("values");
    for (int64_t ahead = 0; first + ahead < table.known_before; ahead += 1 + ahead / 16) {
      const double expected = table.base * values[std::min(ahead, std::ssize(values) - 1)];
      if (!(std::abs(ValueAt(formula, first + ahead) - expected) <= 1e-6 * table.base)) return false;
    }
    return true;
  };
  return table.base > 0 && Attempt(follows).value_or(false) ? std::optional(formula) : std::nullopt;
}

// What a live scheduler gave when a copy of it was stepped on from here.
Curve Tabulated(C c) {
  const auto table = [&](const Json& all) {
    auto values = all.at(c.index).get<std::vector<double>>();
    if (values.empty()) Refuse(Corrupt("its table of learning rates is empty."));
    const double peak = std::ranges::max(values);
    for (double& value : values) value = peak == 0 ? 0 : value / peak;
    return Scheduled{peak, {Confined({"table", {{"values", values}}}, c.Int("last_epoch"))}};
  };
  Scheduled rate = table(c.state.at("_rates"));
  if (c.state.contains("_known_steps")) rate.known_before = c.Int("last_epoch") + c.Int("_known_steps");
  if (c.state.contains("_formulas"))
    rate = AsFormula(c.state["_formulas"].at(c.index), rate, c.Int("last_epoch")).value_or(rate);
  return {kSets, rate, c.state.contains("_momenta") ? std::optional(table(c.state["_momenta"])) : std::nullopt};
}

// In older versions, a phase that follows an empty first one begins a step late, as its own count shows.
int64_t LagOfPhase(const Json& state, size_t phase) {
  const Json& milestones = state.at("_milestones");
  const int64_t position = PositionOf(state);
  const bool is_running =
      phase > 0 && milestones.at(phase - 1) == 0 && (phase >= milestones.size() || position < milestones[phase]);
  return is_running && PositionOf(state.at("_schedulers").at(phase)) == position - 1 ? 1 : 0;
}

Curve Sequential(C c) {
  const Json& children = c.state.at("_schedulers");
  Ints milestones;
  for (const double milestone : c.state.at("_milestones"))
    milestones.push_back(WholeSteps(Whole("milestones", milestone)));
  Curve all{kSets, {c.Option("initial_lr")}};
  for (size_t i = 0; i < children.size(); ++i) {
    const int64_t start = (i == 0 ? 0 : milestones.at(i - 1)) + LagOfPhase(c.state, i);
    const std::optional<int64_t> stop = i < milestones.size() ? std::optional(milestones[i]) : std::nullopt;
    const Curve child = ReadScheduler(children[i], c.options, c.index);
    if (child.kind == kUnknown && stop && *stop <= c.Int("last_epoch")) continue;
    if (const auto end = child.rate.known_before; end && start + *end < stop.value_or(INT64_MAX))
      all.rate.known_before = std::min(start + *end, all.rate.known_before.value_or(INT64_MAX));
    if (child.kind == kUnknown || (child.momentum && (stop || start > c.Int("last_epoch")))) return {kUnknown};
    if (child.rate.base != all.rate.base) {
      const double share = child.rate.base / all.rate.base;
      all.rate.schedules.push_back(Confined(Ramp(share, share, 1), start, stop));
    }
    for (const Spec& schedule : child.rate.schedules) all.rate.schedules.push_back(Confined(schedule, start, stop));
    all.momentum = child.momentum;
    if (!all.momentum) continue;
    for (Spec& schedule : all.momentum->schedules) schedule = Confined(schedule, start);
  }
  return all;
}

Curve Chained(C c) {
  std::vector<Curve> curves;
  Curve product{kMultiplies};
  for (const Json& child : c.state.at("_schedulers")) {
    const Curve curve = ReadScheduler(child, c.options, c.index);
    if (curve.kind != kHolds && PositionOf(child) != PositionOf(c.state)) return {kUnknown};
    product.rate.base = curve.kind == kHolds ? product.rate.base : curve.rate.base;
    if (!child.contains("total_iters") || PositionOf(child) < child["total_iters"]) curves.push_back(curve);
  }
  if (curves.size() == 1) return curves[0];
  for (const Curve& curve : curves) {
    const bool falls_to_zero = curve.kind == kCosine && curve.rate.schedules[0].Number("to") == 0;
    if (curve.kind != kMultiplies && curve.kind != kHolds && !falls_to_zero) return {kUnknown};
    // From its trough, torch's cosine rises without the other factors.
    if (const int64_t trough = falls_to_zero ? WholeSteps(curve.rate.schedules[0].Number("steps")) : 0; falls_to_zero) {
      if (PositionOf(c.state) > trough) return {kUnknown};
      product.rate.known_before = std::min(trough + 1, product.rate.known_before.value_or(INT64_MAX));
    }
    product.rate.schedules.insert(product.rate.schedules.end(), curve.rate.schedules.begin(),
                                  curve.rate.schedules.end());
  }
  return product;
}

// From the schedules of other dialects to a scheduler's arguments.
void PerStepFactor(Spec& spec, double& /*rate*/) {
  spec.settings["factor"] = std::pow(spec.Number("factor"), 1 / spec.Number("steps"));
  spec.settings["steps"] = 1.0;
}

void FactorsAtMilestones(Spec& spec, double& rate) {
  BoundariesToMilestones(spec);
  for (double before = rate; double& value : std::get<std::vector<double>>(spec.settings["values"]))
    value /= std::exchange(before, value);
}

void SharesOfPeak(Spec& spec, double& rate) {
  const double peak = std::max(rate, spec.Number("end"));
  spec.settings["from"] = std::exchange(rate, peak) / peak;
  spec.settings["end"] = spec.Number("end") / peak;
}

void LeastRate(Spec& spec, double& rate) {
  rate = spec.NumberOr("warmup_target", rate);
  spec.settings["alpha"] = spec.Number("alpha") * rate;
}

}  // namespace

Spec Ramp(double from, double to, double steps, const char* shape) {
  return {"ramp", {{"from", from}, {"to", to}, {"steps", steps > 0 ? steps : 1}, {"shape", shape}}};
}

Spec Confined(Spec schedule, int64_t start, std::optional<int64_t> stop) {
  if (schedule.Has("stop")) stop = std::min(stop.value_or(INT64_MAX), start + schedule.Integer("stop"));
  if (stop) schedule.settings["stop"] = *stop;
  if (start != 0) schedule.settings["start"] = start + schedule.Integer("start");
  return schedule;
}

const std::vector<SchedulerClass>& SchedulerClasses() {
  using enum Argument::Trait;
  static const Argument total_iters{"total_iters", "steps", 5, kWhole};
  static const Argument eta_min{"eta_min", "alpha", 0.0};
  static const std::string no_warmup = "cosine: torch's CosineAnnealingLR has no warm-up, and rises again after T_max";
  // clang-format off
  static const std::vector<SchedulerClass> classes = {
      {{"any other, live"}, {"_rates"}, Tabulated},
      {{"SequentialLR"}, {"_milestones"}, Sequential},
      {{"ChainedScheduler"}, {"_schedulers"}, Chained},
      {{"OneCycleLR"}, {"_schedule_phases"}, OneCycle},
      {{"CyclicLR"}, {"total_size", "step_ratio"}, Cyclic},
      {{"CosineAnnealingWarmRestarts", {"cosine_restarts", {{"peak_factor", 1.0}}},
        {{"T_0", "steps", {}, kWhole}, {"T_mult", "period_factor", 1, kWhole}, eta_min},
        {}, {LeastRate}, {{"peak_factor", "m_mul: torch's restarts all begin at the same learning rate"}}}, {"T_0", "T_cur"},
        WarmRestarts},
      {{"CosineAnnealingLR", {"cosine"}, {{"T_max", "steps", {}, kWhole}, eta_min},
        {}, {LeastRate}, {{"warmup_target", no_warmup}, {"warmup_steps", no_warmup}}}, {"T_max", "eta_min"}, Cosine},
      {{"StepLR", {"exponential", {{"staircase", true}}},
        {{"step_size", "steps", {}, kWhole}, {"gamma", "factor", 0.1}}},
        {"step_size", "gamma"}, [](C c) { return Exponential(c, Whole("step_size", c.Number("step_size"))); }},
      {{"MultiStepLR", {"piecewise"}, {{"milestones", "boundaries", {}, kWhole}, {"gamma", "values", 0.1}},
        {}, {FactorsAtMilestones}}, {"milestones", "gamma"}, MultiStep},
      {{"ExponentialLR", {"exponential", {{"steps", 1.0}}}, {{"gamma", "factor"}},
        {}, {PerStepFactor}}, {"gamma"}, [](C c) { return Exponential(c, 1); }},
      {{"PolynomialLR", {"polynomial"}, {total_iters, {"power", "power", 1.0}},
        {}, {}, {{"end", "end_learning_rate: torch's PolynomialLR ends at 0"}}}, {"power", "total_iters"}, Polynomial},
      {{"LinearLR", {"polynomial", {{"power", 1.0}}},
        {{"start_factor", "from", 1.0 / 3}, {"end_factor", "end", 1.0}, total_iters},
        {}, {SharesOfPeak}}, {"start_factor", "total_iters"},
        [](C c) { return c.Multiplies(Ramp(c.Number("start_factor"), c.Number("end_factor"), TotalIters(c))); }},
      {{"ConstantLR", {}, {{"factor", "", 1.0 / 3}, total_iters}}, {"factor", "total_iters"}, Constant},
      {{"SWALR"}, {"anneal_epochs"}, WeightAveraging},
      {{"ReduceLROnPlateau"}, {"patience"}, [](C c) { return Curve{kHolds, {c.Option("lr")}}; }},
  };
  // clang-format on
  return classes;
}

const SchedulerClass* RecognizeScheduler(const Json& state) {
  for (const SchedulerClass& type : SchedulerClasses()) {
    if (!std::ranges::all_of(type.signs, [&](std::string_view sign) { return state.contains(sign); })) continue;
    if (type.arguments.empty()) return &type;
    // Further attributes are those of a subclass, or of someone else's class.
    for (const auto& [key, value] : state.items()) {
      const bool common = key.starts_with('_') || key == "base_lrs" || key == "last_epoch" || key == "verbose" ||
                          key == "optimizer" || key == "T_i" || key == "T_cur";
      if (!common && !type.FindArgument(key)) return nullptr;
    }
    return &type;
  }
  return nullptr;
}

int64_t PositionOf(const Json& state) {
  if (state.contains("last_epoch")) return WholeSteps(state["last_epoch"]);
  const Json& children = state.at("_schedulers");
  const auto counting = std::ranges::find_if(children, [](const Json& child) { return !child.contains("patience"); });
  return PositionOf(counting == children.end() ? children.at(0) : *counting);
}

Curve ReadScheduler(const Json& state, const Json& options, size_t index, int64_t ticks) {
  const SchedulerClass* type = RecognizeScheduler(state);
  return type ? At(type->name, [&] { return type->read({state, options, index, ticks}); }) : Curve{kUnknown};
}

Json NewSchedulerState(const Json& call, const Json& groups) {
  const std::string name = TextMember(call, "name");
  const auto type = std::ranges::find_if(SchedulerClasses(), [&](const SchedulerClass& each) {
    return absl::EqualsIgnoreCase(each.name, name.substr(name.rfind('.') + 1));
  });
  if (type == SchedulerClasses().end()) return nullptr;
  if (type->arguments.empty())
    Refuse(Unsupported(
        type->name,
        " is read only from a checkpoint. Make it in PyTorch, and save its state_dict with the optimizer's."));
  Json state = type->Defaults();
  Config kwargs(Member(call, "kwargs"));
  for (auto& [key, value] : state.items()) {
    if (key == "milestones") {
      if (!kwargs.Has(key)) Refuse(Invalid("'milestones' is missing."));
      value = Json::object();
      for (const int64_t milestone : kwargs.IntList(key, Ints()))
        value[absl::StrCat(milestone)] = value.value(absl::StrCat(milestone), 0) + 1;
    } else if (value.is_null() || kwargs.Has(key)) {
      value = type->FindArgument(key)->traits & Argument::kWhole ? Json(kwargs.Count(key)) : Json(kwargs.Number(key));
    }
  }
  kwargs.Finish();
  if (state.contains("T_0")) state["T_cur"] = 0;
  state["last_epoch"] = 0;
  for (const Json& group : groups)
    state["base_lrs"].push_back(group.at(group.contains("initial_lr") ? "initial_lr" : "lr"));
  return state;
}

void AdvanceScheduler(Json& state, int64_t position, const Json& rates) {
  if (state.contains("patience")) return;
  state["_last_lr"] = rates;
  Ints lags(Member(state, "_schedulers").size());
  for (size_t i = 0; i < lags.size() && state.contains("_milestones"); ++i) lags[i] = LagOfPhase(state, i);
  if (state.contains("last_epoch")) state["last_epoch"] = position;
  if (state.contains("_schedulers")) {
    const Json milestones = Member(state, "_milestones");
    for (size_t i = 0; i < state["_schedulers"].size(); ++i) {
      const int64_t start = i == 0 || milestones.is_null() ? 0 : WholeSteps(milestones.at(i - 1)) + lags[i];
      const int64_t last = i < milestones.size() ? std::min(position, WholeSteps(milestones[i]) - 1) : position;
      if (last >= start) AdvanceScheduler(state["_schedulers"][i], last - start, rates);
    }
  } else if (state.contains("T_0")) {
    int64_t length = std::max<int64_t>(state["T_0"].get<int64_t>(), 1);
    const int64_t growth = state["T_mult"];
    while (growth > 1 && position >= length) {
      position -= length;
      length = WholeSteps(static_cast<double>(length) * static_cast<double>(growth));
    }
    state.update({{"T_i", length}, {"T_cur", position % length}});
  } else {
    state["_step_count"] = position + 1;
  }
  if (!state.contains("anneal_func")) return;
  if (state.contains("_schedule_phases"))
    state["_anneal_func_type"] = TextMember(state, "anneal_func").ends_with("linear") ? "linear" : "cos";
  state.erase("anneal_func");
}

}  // namespace onnx_resume::torch
