#include <cmath>

#include "converters/torch/config.h"

namespace onnx_resume::torch {
namespace {

constexpr const char* kTarget = "torch";

bool IsWhole(double number) { return number == std::floor(number); }

Json Scheduler(std::string_view name, Json kwargs) {
  return Call(absl::StrCat("torch.optim.lr_scheduler.", name), std::move(kwargs));
}

// Keras changes the rate after the step at a boundary, and torch at a milestone.
Json Milestones(double rate, const Spec& spec) {
  Json schedulers = Json::array();
  const std::vector<double> boundaries = spec.Numbers("boundaries");
  for (size_t i = 0; const double value : spec.Numbers("values")) {
    if (rate == 0) return Json::array();
    const Json milestones = Json::array({WholeSteps(boundaries.at(i++)) + 1});
    schedulers.push_back(
        Scheduler("MultiStepLR", {{"milestones", milestones}, {"gamma", value / std::exchange(rate, value)}}));
  }
  return schedulers;
}

// Empty if torch has none that is even close.
// `peak` is the optimizer's lr, which a scheduler can only scale down.
Json Schedulers(Recipe& recipe, const Spec& spec, double& peak) {
  const double rate = recipe.group.rate.base;
  const auto steps = WholeSteps(spec.NumberOr("steps", 0));
  const auto one = [](std::string_view name, Json kwargs) { return Json::array({Scheduler(name, std::move(kwargs))}); };
  if (spec.kind == "piecewise") return Milestones(rate, spec);
  if (spec.kind == "exponential" && !spec.Is("staircase", true))
    return one("ExponentialLR", {{"gamma", std::pow(spec.NumberOr("factor", 0), 1 / spec.NumberOr("steps", 0))}});
  if (!IsWhole(spec.NumberOr("steps", 0))) return Json::array();
  if (spec.kind == "exponential") return one("StepLR", {{"step_size", steps}, {"gamma", spec.NumberOr("factor", 0)}});
  if (spec.kind == "polynomial" && !spec.Is("cycle", true)) {
    const double end = spec.NumberOr("end", 0);
    if (end != 0 && rate != 0 && spec.NumberOr("power", 0) == 1) {
      peak = std::max(rate, end);
      return one("LinearLR", {{"start_factor", rate / peak}, {"end_factor", end / peak}, {"total_iters", steps}});
    }
    if (end != 0) recipe.Differs("end_learning_rate: torch's PolynomialLR ends at 0");
    return one("PolynomialLR", {{"total_iters", steps}, {"power", spec.NumberOr("power", 0)}});
  }
  if (spec.kind == "cosine") {
    recipe.Differs(spec.Has("warmup_target")
                       ? "cosine: torch's CosineAnnealingLR has no warm-up, and rises again after T_max"
                       : "cosine: torch's CosineAnnealingLR rises again after T_max");
    if (spec.Has("warmup_target")) peak = spec.NumberOr("warmup_target", 0);
    return one("CosineAnnealingLR", {{"T_max", steps}, {"eta_min", spec.NumberOr("alpha", 0) * peak}});
  }
  if (spec.kind == "cosine_restarts" && IsWhole(spec.NumberOr("period_factor", 0))) {
    if (spec.NumberOr("peak_factor", 0) != 1) recipe.Differs("m_mul: torch's restarts all begin at the same rate");
    return one("CosineAnnealingWarmRestarts", {{"T_0", steps},
                                               {"T_mult", WholeSteps(spec.NumberOr("period_factor", 0))},
                                               {"eta_min", spec.NumberOr("alpha", 0) * rate}});
  }
  return Json::array();
}

// Returns the class's name.
std::string AdamFamily(Recipe& recipe, Json& kwargs) {
  const Spec& rule = recipe.rule();
  kwargs.update(
      {{"betas", {rule.NumberOr("beta1", 0), rule.NumberOr("beta2", 0)}}, {"eps", rule.NumberOr("epsilon", 0)}});
  recipe.ExpectEpsilonAt(rule.kind == "adamax" ? "max" : rule.kind == "radam" ? "raw" : "corrected", kTarget);
  if (rule.kind == "adamax") return "Adamax";
  if (rule.kind == "nadam") kwargs["momentum_decay"] = rule.NumberOr("momentum_decay", 0);
  if (rule.kind == "radam" && (rule.NumberOr("threshold", 0) != 5 || rule.Is("amsgrad", true)))
    recipe.Differs("radam: torch's threshold is 5, and it has no amsgrad");
  if (rule.kind != "adam") return rule.kind == "nadam" ? "NAdam" : "RAdam";
  kwargs["amsgrad"] = rule.Is("amsgrad", true);
  if (rule.Is("amsgrad_of", "corrected")) recipe.Differs("amsgrad: torch takes the maximum before bias correction");
  return "Adam";
}

std::string Rule(Recipe& recipe, Json& kwargs) {
  const Spec& rule = recipe.rule();
  const std::string& kind = rule.kind;
  recipe.ExpectRateInBuffer(false, kTarget);
  if (kind == "adam" || kind == "adamax" || kind == "nadam" || kind == "radam") return AdamFamily(recipe, kwargs);
  if (kind == "sgd" || kind == "momentum") {
    kwargs.update({{"momentum", rule.NumberOr("momentum", 0)},
                   {"dampening", rule.NumberOr("dampening", 0)},
                   {"nesterov", rule.Is("nesterov", true)}});
    return "SGD";
  }
  if (kind == "adagrad") {
    const auto [start, epsilon] = recipe.AdagradFor("outside", kTarget);
    kwargs.update({{"initial_accumulator_value", start}, {"eps", epsilon}});
    return "Adagrad";
  }
  if (kind == "adadelta") {
    kwargs.update({{"rho", rule.NumberOr("rho", 0)}, {"eps", rule.NumberOr("epsilon", 0)}});
    return "Adadelta";
  }
  if (kind == "rmsprop") {
    recipe.ExpectEpsilonAt("outside", kTarget);
    kwargs.update({{"alpha", rule.NumberOr("rho", 0)},
                   {"eps", rule.NumberOr("epsilon", 0)},
                   {"momentum", rule.NumberOr("momentum", 0)},
                   {"centered", rule.Is("centered", true)}});
    return "RMSprop";
  }
  if (kind != "adafactor") recipe.RefuseRule(kTarget);
  recipe.Differs("adafactor: torch uses its first epsilon as a floor, and scales by the weight before its decay");
  kwargs.update({{"beta2_decay", rule.NumberOr("beta2_decay", 0)},
                 {"eps", {rule.NumberOr("epsilon1", 0), rule.NumberOr("epsilon2", 0)}},
                 {"d", rule.NumberOr("clip_threshold", 0)}});
  return "Adafactor";
}

Json OptimizerCall(Recipe& recipe, Json kwargs) {
  std::string name = Rule(recipe, kwargs);
  const bool wants_decoupled = recipe.group.decay && recipe.group.decay->kind != "coupled";
  const bool decoupled = name == "Adafactor" || (wants_decoupled && name.ends_with("Adam"));
  kwargs["weight_decay"] = recipe.DecayAs(decoupled ? "rate_scaled" : "coupled", kTarget);
  if (decoupled && name == "Adam") name = "AdamW";
  if (decoupled && name.ends_with("Adam")) kwargs["decoupled_weight_decay"] = true;
  return Call("torch.optim." + name, kwargs);
}

}  // namespace

Json WriteConfig(Recipe& recipe) {
  Json chain = Json::array();
  if (const std::optional<LossScale> scale = recipe.loss_scale; scale && scale->growth_steps > 0) {
    chain.push_back(
        Call("torch.amp.GradScaler", {{"init_scale", scale->scale}, {"growth_interval", scale->growth_steps}}));
    if (scale->count_skipped_steps)
      recipe.Differs("loss scale: only Keras 2 counts a skipped step and keeps the scale at 1 or more");
    if (!scale->count_skipped_steps && !recipe.has_constant_rate())
      recipe.Differs("loss scale: a torch scheduler also advances on a skipped step");
  } else if (scale) {
    recipe.Drop({"static loss scale"}, kTarget);
  }
  for (const Spec& step : recipe.steps) {
    if (step.kind == "clip_value") {
      chain.push_back(Call("torch.nn.utils.clip_grad_value_", {{"clip_value", step.NumberOr("limit", 0)}}));
    } else if (step.kind == "clip_global_norm") {
      chain.push_back(Call("torch.nn.utils.clip_grad_norm_", {{"max_norm", step.NumberOr("limit", 0)}}));
      recipe.Differs("global_clipnorm: torch adds 1e-6 to the norm");
    } else {
      recipe.Drop(step, kTarget);
    }
  }

  double peak = recipe.group.rate.base;
  Json kwargs = {{"lr", peak}};
  Json schedulers = Json::array();
  for (const Spec& schedule : recipe.group.rate.schedules) {
    const Json more = Schedulers(recipe, schedule, peak);
    schedulers.insert(schedulers.end(), more.begin(), more.end());
    kwargs["lr"] = peak;
    if (recipe.rule().kind == "adagrad" && schedule.kind == "inverse_time" && !schedule.Flag("staircase") &&
        !kwargs.contains("lr_decay")) {
      kwargs["lr_decay"] = schedule.Number("factor") / schedule.Number("steps");
    } else if (more.empty()) {
      recipe.Drop(schedule, kTarget);
    }
  }
  chain.push_back(OptimizerCall(recipe, kwargs));
  chain.insert(chain.end(), schedulers.begin(), schedulers.end());
  return {{"dialect", kTarget}, {"chain", chain}};
}

}  // namespace onnx_resume::torch
