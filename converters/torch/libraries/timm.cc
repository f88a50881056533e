// The checkpoints of timm's train.py, and its schedulers in any loop.
#include <cmath>
#include <numbers>

#include "converters/config/config.h"
#include "converters/torch/libraries/libraries.h"
#include "optimizers/formula_recorder.h"

namespace onnx_resume::torch {
namespace {

// From 1 to 0 over the `length` of a cycle.
Value FallOfCycle(Config& c, Value done, Value length) {
  if (c.Has("lb")) {
    const Value at = c.Number("lb") + (c.Number("ub") - c.Number("lb")) * (done / length);
    return 1 / (1 + Exp(2 * at));
  }
  const Value share = Pow(done / length, c.Number("k_decay", 1));
  return c.Has("power") ? Pow(1 - share, c.Number("power")) : (1 + Cos(std::numbers::pi * share)) / 2;
}

Value Cycles(Config& c, double peak, Value t) {
  // Up to timm 0.4 the least rate fades too, and a limit of 0 is none.
  const bool is_old = c.Has("t_mul");
  const double growth = c.Number(is_old ? "t_mul" : "cycle_mul");
  const double fading = c.Number(is_old ? "decay_rate" : "cycle_decay");
  const double limit = is_old && c.Number("cycle_limit") == 0 ? 0x1p53 : c.Number("cycle_limit");
  const double first = c.Number("t_initial");
  const double least = c.Number("lr_min");
  const Value cycle = Floor(growth == 1 ? t / first : Log(1 - t / first * (1 - growth)) / std::log(growth));
  const Value length = Pow(growth, cycle) * first;
  const Value begin = growth == 1 ? cycle * first : (1 - Pow(growth, cycle)) / (1 - growth) * first;
  const Value fade = Pow(fading, cycle);
  const Operand low = is_old ? Operand(fade * least) : Operand(least);
  const double last = is_old && c.Has("lb") ? least * std::pow(fading, limit) : least;
  return Where(Less(cycle, limit), low + (peak * fade - low) * FallOfCycle(c, t - begin, length), last);
}

Value WarmupStableDecay(Config& c, double peak, Value t) {
  const std::string stable = c.Choice("stable_fn", {"constant", "rsqrt", "power"});
  const double power = stable == "constant" ? 0 : stable == "rsqrt" ? 0.5 : c.Number("stable_power");
  const double least = c.Number("lr_min");
  const Value level = Max(peak * Pow(1 + t / c.Number("stable_timescale", 1), -power), least);
  const Value done = Clamp((t - c.Number("t_initial")) / c.Number("decay_t") + 1, 0, 1);
  const double ratio = c.Number("decay_ratio", 0.1);
  c.Ignore({"stable_power", "decay_power"});
  if (!c.Has("decay_fn")) Refuse(Unsupported("its decay_fn is code."));
  const std::string shape = c.Text("decay_fn");
  const Value left = shape == "linear"   ? 1 - done
                     : shape == "1-sqrt" ? 1 - Sqrt(done)
                     : shape == "cosine" ? (1 + Cos(std::numbers::pi * done)) / 2
                     : shape == "power"  ? 1 - Pow(done, c.Number("decay_power", 0.5))
                                         : (Pow(ratio, done) - ratio) / (1 - ratio);
  return least + (level - least) * left;
}

Value AfterTimmWarmup(Config& c, double peak, Value t) {
  if (c.Has("stable_fn")) return WarmupStableDecay(c, peak, t - c.Number("warmup_t"));
  if (c.Flag("warmup_prefix")) t = t - c.Number("warmup_t");
  if (c.Has("cycle_limit")) return Cycles(c, peak, t);
  if (!c.Has("decay_t")) Refuse(Unsupported("it waits for metrics, or is a class that is not supported."));
  if (!c.Get("decay_t").is_array()) return peak * Pow(c.Number("decay_rate"), Floor(t / c.Number("decay_t")));
  Value rate = t.algebra().Constant(peak, DType::kFloat64);
  for (const double milestone : c.Numbers("decay_t"))
    rate = rate * Where(Less(t + 1, milestone), 1, t.algebra().Constant(c.Number("decay_rate"), DType::kFloat64));
  return rate;
}

// Of a scheduler that the loop tells a count which is `lag` too low.
std::vector<Scheduled> TimmRates(const Json& state, const Json& groups, double lag) {
  Config c(state);
  if (c.Has("noise_range_t")) Refuse(Unsupported("it adds noise to the learning rate."));
  if (c.Text("param_group_field", "lr") != "lr") Refuse(Unsupported("it moves another setting than 'lr'."));
  c.Ignore({"_initial_param_group_field", "base_values", "metric", "t_in_epochs", "noise_pct", "noise_type",
            "noise_std", "noise_seed", "warmup_steps"});
  std::vector<Scheduled> rates;
  for (const Json& group : groups) {
    if (!Member(group, "initial_lr").is_number()) Refuse(Unsupported("it is not this optimizer's scheduler."));
    const double peak = group["initial_lr"];
    const double warmup = c.Number("warmup_t");
    const double start = c.Number("warmup_lr_init");
    const auto rate = [&](Value count) {
      const Value t = lag == 0 ? count : Max(count - lag, 0);
      const Value later = AfterTimmWarmup(c, peak, t);
      if (warmup == 0) return later;
      // Only tanh's warm-up ends on its curve.
      const auto number = [&](double value) { return t.algebra().Constant(value, DType::kFloat64); };
      const Value top = c.Has("lb") && !c.Flag("warmup_prefix") ? Cycles(c, peak, number(warmup)) : number(peak);
      return Where(Less(t, warmup), start + t / warmup * (top - start), later);
    };
    const double scale = group.value("lr_scale", 1.0);
    rates.push_back(ScheduledBy(peak * scale, [&](Value count) { return rate(count) * scale; }));
  }
  c.Finish();
  return rates;
}

ScheduleOrigin TimmOrigin(const Json& state) {
  const char* name = state.contains("stable_fn")           ? "WSDLRScheduler"
                     : state.contains("lb")                ? "TanhLRScheduler"
                     : state.contains("power")             ? "PolyLRScheduler"
                     : state.contains("cycle_limit")       ? "CosineLRScheduler"
                     : Member(state, "decay_t").is_array() ? "MultiStepLRScheduler"
                                                           : "StepLRScheduler";
  Json kwargs = Json::object();
  for (const auto& [key, value] : state.items()) {
    const bool is_derived = key.ends_with("param_group_field") || key == "base_values" || key == "warmup_steps";
    if (!is_derived && !value.is_null() && !key.starts_with("noise")) kwargs[key] = value;
  }
  return {CallText({{"name", name}, {"kwargs", kwargs}})};
}

// The scheduler's state, as timm's create_scheduler_v2 makes it. `unit` is the count's steps in an epoch.
Json StateOfArguments(const Json& arguments, double unit) {
  Config a(arguments);
  const std::string kind = a.Text("sched");
  const double total = a.Number("epochs", 100) * unit;
  const double warmup = a.Number("warmup_epochs", 5) * unit;
  const double decay = a.Number("decay_epochs", a.Mentions("decay_epochs") ? kind == "step" ? 90 : 0.2 : 30);
  Json state = {{"warmup_t", warmup}, {"warmup_lr_init", a.Number("warmup_lr", 1e-5)}};
  state["noise_range_t"] = a.Get("lr_noise");
  if (kind == "wsd" || kind == "rsqrt") {
    const double span = a.Flag("warmup_prefix") ? total : total - warmup;
    state.update({{"t_initial", span},
                  {"decay_t", std::nearbyint(decay * (decay < 1 ? span : unit))},
                  {"lr_min", a.Number("min_lr", 0)},
                  {"stable_fn", kind == "wsd" ? "constant" : "rsqrt"},
                  {"decay_fn", a.Text("lr_decay_fn", kind == "wsd" ? "1-sqrt" : "linear")}});
    if (kind == "rsqrt") state["stable_timescale"] = a.Number("lr_stable_timescale", warmup / unit) * unit;
    return state;
  }
  state["warmup_prefix"] = a.Flag("warmup_prefix");
  const double factor = a.Number("decay_rate", 0.1);
  if (kind == "cosine" || kind == "tanh" || kind == "poly") {
    state.update({{"t_initial", total}, {"lr_min", a.Number("min_lr", 0)}});
    state["cycle_limit"] = a.Number("lr_cycle_limit", 1);
    const bool is_old = a.Has("lr_cycle_mul") && !a.Has("lr_cycle_decay");
    if (is_old && kind == "tanh") Refuse(Unsupported("this timm's tanh schedule had other bounds."));
    state[is_old ? "t_mul" : "cycle_mul"] = a.Number("lr_cycle_mul", 1);
    state[is_old ? "decay_rate" : "cycle_decay"] = is_old ? factor : a.Number("lr_cycle_decay", 0.1);
    state.update(kind == "tanh" ? Json{{"lb", -7}, {"ub", 3}} : Json{{"k_decay", a.Number("lr_k_decay", 1)}});
    if (kind == "poly") state["power"] = factor;
  } else if (kind == "step" || kind == "constant") {
    state.update({{"decay_t", kind == "step" ? decay * unit : 1}, {"decay_rate", kind == "step" ? factor : 1}});
  } else if (kind == "multistep") {
    std::vector<double> milestones = a.Has("decay_milestones") ? a.Numbers("decay_milestones") : std::vector{30., 60.};
    for (double& milestone : milestones) milestone *= unit;
    state.update({{"decay_t", milestones}, {"decay_rate", factor}});
  }
  return state;
}

// train.py saves at the end of an epoch, before it steps the scheduler. Its `epoch` counts from 0.
LibrarySchedule ScheduleOfScript(const Json& arguments, int64_t epoch, bool has_ended_epoch, bool may_skip,
                                 const ScheduleQuery& q) {
  std::optional<int64_t> length = q.options.steps_per_epoch;
  const int64_t updates = q.updates.value_or(0);
  if (!length && has_ended_epoch && !may_skip && updates > 0 && updates % (epoch + 1) == 0) {
    length = updates / (epoch + 1);
    q.run.Conclude(absl::StrCat("An epoch has ", *length, " updates."));
  }
  if (!length) q.run.Ask(QuestionOnEpochLength());
  if (!length) return {};
  const int64_t end = WholeSteps(static_cast<double>(epoch + 1) * static_cast<double>(*length));
  const bool is_counted = q.updates && !may_skip;
  if (is_counted && (updates > end || updates < (has_ended_epoch ? end : end - *length))) {
    Refuse(Invalid("with epochs of ", *length, " steps, epoch ", epoch, " ends at update ", end,
                   ", but the optimizer has taken ", updates, ". Check --steps-per-epoch."));
  }
  if (!is_counted && !has_ended_epoch) {
    q.run.Ask({"Was it saved within an epoch, as a recovery file is? Then nothing shows its step.",
               "schedule",
               {"hold"},
               "The checkpoint was saved at the end of an epoch."});
  }
  q.run.step = is_counted ? updates : end;
  const bool by_update = Member(arguments, "sched_on_updates") == true;
  const Json state = StateOfArguments(arguments, by_update ? static_cast<double>(*length) : 1);
  const std::vector<Scheduled> rates = TimmRates(state, q.groups, 0);
  const int64_t position = by_update ? q.run.step : epoch;
  // A recovery file is written before the scheduler's step_update.
  if (!AreAt(rates, position, q.groups) && (has_ended_epoch || !by_update || !AreAt(rates, position - 1, q.groups)))
    RefuseOtherRate(rates, position, q.groups);
  return {rates, {}, {.counts_batches = true, .period = by_update ? 1 : *length}, TimmOrigin(state)};
}

// timm's schedulers keep no count. The loop tells them one, and many loops are one behind.
LibrarySchedule ScheduleOfOwnLoop(const Json& state, std::optional<int64_t> epoch, const ScheduleQuery& q) {
  TimmRates(state, q.groups, 0);
  const std::optional<int64_t> length = q.options.steps_per_epoch;
  const bool by_epoch = Member(state, "t_in_epochs") != false;
  const bool is_counted = q.updates || q.run.step > 0;
  if (!is_counted && !epoch) Refuse(Unsupported("nothing shows its step. Save the count as `step`."));
  if (!length && (by_epoch || !is_counted)) {
    q.run.Ask(QuestionOnEpochLength());
    return {};
  }
  const int64_t end =
      WholeSteps((static_cast<double>(epoch.value_or(0)) + 1) * static_cast<double>(length.value_or(1)));
  // A scaler skips updates, which the loop still counts.
  const bool is_short = q.run.loss_scale && epoch && length && q.run.step < end && q.run.step % *length != 0;
  if (!is_counted || is_short) {
    q.run.step = end;
    q.run.Ask({"Was it saved within an epoch, or does `epoch` count from 1? Then save the count of updates as `step`.",
               "",
               {},
               "The checkpoint was saved at the end of its epoch, which counts from 0."});
  }
  const int64_t period = by_epoch ? length.value_or(1) : 1;
  const int64_t position = q.run.step / period;
  Config given(Member(q.options.schedule, "kwargs"));
  const int64_t lag = given.Int("lag", 0);
  given.Finish();
  const std::vector<Scheduled> rates = TimmRates(state, q.groups, static_cast<double>(lag));
  const bool has_stepped = AreAt(rates, position, q.groups);
  const bool may_be_behind = position > 0 && AreAt(rates, position - 1, q.groups);
  if (!has_stepped && !may_be_behind) RefuseOtherRate(rates, position, q.groups);
  if (may_be_behind && q.options.schedule.is_null()) {
    q.run.Ask({absl::StrCat("Does the loop tell timm's scheduler the number of the ", by_epoch ? "epoch" : "update",
                            " that has just ended, as DeiT and Swin do? Then its lag is 1. If it tells it the next "
                            "one's, the lag is 0."),
               "schedule",
               {"saved:lag=1|0"},
               has_stepped ? "The loop tells the scheduler the number of the next epoch or update." : ""});
  }
  return {rates, {}, {.counts_batches = true, .period = period}, TimmOrigin(state)};
}

}  // namespace

LibraryScheduler TimmScheduler(Json state, std::optional<int64_t> epoch) {
  return [saved = std::move(state), epoch](const ScheduleQuery& q) { return ScheduleOfOwnLoop(saved, epoch, q); };
}

void TakeTimm(const Pickled& root, Conventions& conventions) {
  using enum Pickled::Kind;
  if (root["version"].integer != 2 || !root["arch"].is(kText) || !root["args"]["sched"].is(kText)) return;
  const Json arguments = ToJson(root["args"]);
  Config a(arguments);
  Checkpoint& checkpoint = conventions.checkpoint;
  checkpoint.written_by = "timm";
  checkpoint.optimizer_name = a.Text("opt");
  checkpoint.keeps_model_order = true;
  const std::string clip_mode = a.Text("clip_mode", "norm");
  if (a.Has("clip_grad") && clip_mode != "norm") {
    checkpoint.questions.push_back(
        {"It clipped by '" + clip_mode +
             "', which a run from a checkpoint cannot. To continue with another clipping, or 0 for none:",
         "clip-global-norm",
         {"N"}});
  } else if (a.Mentions("clip_grad")) {
    checkpoint.clip_global_norm = a.Number("clip_grad", 0);
  }
  // With mixup, the labels are smoothed as they are mixed.
  if (a.Number("mixup", 0) == 0 && a.Number("cutmix", 0) == 0 && !a.Has("cutmix_minmax"))
    checkpoint.label_smoothing = a.Number("smoothing", 0);
  if (a.Flag("amp")) checkpoint.precision = "mixed_" + a.Text("amp_dtype", "float16");
  if (a.Int("grad_accum_steps", 1) * a.Int("world_size", 1) > 1)
    checkpoint.evidence.emplace_back("Each update came from several batches. Give a step here the rows of them all.");
  if (a.Flag("model_ema") && !a.Flag("model_ema_warmup")) conventions.average_decay = a.Number("model_ema_decay");
  conventions.understood = {"args", "saver"};
  if (a.Text("sched") == "none") return;
  conventions.scheduler = [arguments, epoch = WholeSteps(static_cast<double>(root["epoch"].integer)),
                           has_ended_epoch = !root["metric"].is(kNone),
                           may_skip = !root["amp_scaler"].is(kNone)](const ScheduleQuery& q) {
    return ScheduleOfScript(arguments, std::max<int64_t>(epoch, 0), has_ended_epoch, may_skip, q);
  };
}

}  // namespace onnx_resume::torch
