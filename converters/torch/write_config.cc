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
  const auto steps = WholeSteps(spec.Number("steps"));
  const auto one = [](std::string_view name, Json kwargs) { return Json::array({Scheduler(name, std::move(kwargs))}); };
  if (spec.kind == "piecewise") return Milestones(rate, spec);
  if (spec.kind == "exponential" && !spec.Flag("staircase"))
    return one("ExponentialLR", {{"gamma", std::pow(spec.Number("factor"), 1 / spec.Number("steps"))}});
  if (!IsWhole(spec.Number("steps"))) return Json::array();
  if (spec.kind == "exponential") return one("StepLR", {{"step_size", steps}, {"gamma", spec.Number("factor")}});
  if (spec.kind == "polynomial" && !spec.Flag("cycle")) {
    const double end = spec.Number("end");
    if (end != 0 && rate != 0 && spec.Number("power") == 1) {
      peak = std::max(rate, end);
      return one("LinearLR", {{"start_factor", rate / peak}, {"end_factor", end / peak}, {"total_iters", steps}});
    }
    if (end != 0) recipe.Differs("end_learning_rate: torch's PolynomialLR ends at 0");
    return one("PolynomialLR", {{"total_iters", steps}, {"power", spec.Number("power")}});
  }
  if (spec.kind == "cosine") {
    recipe.Differs(spec.Has("warmup_target")
                       ? "cosine: torch's CosineAnnealingLR has no warm-up, and rises again after T_max"
                       : "cosine: torch's CosineAnnealingLR rises again after T_max");
    if (spec.Has("warmup_target")) peak = spec.Number("warmup_target");
    return one("CosineAnnealingLR", {{"T_max", steps}, {"eta_min", spec.Number("alpha") * peak}});
  }
  if (spec.kind == "cosine_restarts" && IsWhole(spec.Number("period_factor"))) {
    if (spec.Number("peak_factor") != 1) recipe.Differs("m_mul: torch's restarts all begin at the same rate");
    return one("CosineAnnealingWarmRestarts", {{"T_0", steps},
                                               {"T_mult", WholeSteps(spec.Number("period_factor"))},
                                               {"eta_min", spec.Number("alpha") * rate}});
  }
  return Json::array();
}

// Returns the class's name.
std::string AdamFamily(Recipe& recipe, Json& kwargs) {
  const Spec& rule = recipe.rule();
  kwargs.update({{"betas", {rule.Number("beta1"), rule.Number("beta2")}}, {"eps", rule.Number("epsilon")}});
  recipe.ExpectEpsilonAt(rule.kind == "adamax" ? "max" : rule.kind == "radam" ? "raw" : "corrected", kTarget);
  if (rule.kind == "adamax") return "Adamax";
  if (rule.kind == "nadam") kwargs["momentum_decay"] = rule.Number("momentum_decay");
  if (rule.kind == "radam" && (rule.Number("threshold") != 5 || rule.Flag("amsgrad")))
    recipe.Differs("radam: torch's threshold is 5, and it has no amsgrad");
  if (rule.kind != "adam") return rule.kind == "nadam" ? "NAdam" : "RAdam";
  kwargs["amsgrad"] = rule.Flag("amsgrad");
  if (rule.Text("amsgrad_of") == "corrected") recipe.Differs("amsgrad: torch takes the maximum before bias correction");
  return "Adam";
}

std::string Rule(Recipe& recipe, Json& kwargs) {
  const Spec& rule = recipe.rule();
  const std::string& kind = rule.kind;
  recipe.ExpectRateInBuffer(false, kTarget);
  if (kind == "adam" || kind == "adamax" || kind == "nadam" || kind == "radam") return AdamFamily(recipe, kwargs);
  if (kind == "sgd" || kind == "momentum") {
    kwargs.update({{"momentum", rule.Number("momentum")},
                   {"dampening", rule.Number("dampening")},
                   {"nesterov", rule.Flag("nesterov")}});
    return "SGD";
  }
  if (kind == "adagrad") {
    const auto [start, epsilon] = recipe.AdagradFor("outside", kTarget);
    kwargs.update({{"initial_accumulator_value", start}, {"eps", epsilon}});
    return "Adagrad";
  }
  if (kind == "adadelta") {
    kwargs.update({{"rho", rule.Number("rho")}, {"eps", rule.Number("epsilon")}});
    return "Adadelta";
  }
  if (kind == "rmsprop") {
    recipe.ExpectEpsilonAt("outside", kTarget);
    kwargs.update({{"alpha", rule.Number("rho")},
                   {"eps", rule.Number("epsilon")},
                   {"momentum", rule.Number("momentum")},
                   {"centered", rule.Flag("centered")}});
    return "RMSprop";
  }
  if (kind != "adafactor") recipe.RefuseRule(kTarget);
  recipe.Differs("adafactor: torch uses its first epsilon as a floor, and scales by the weight before its decay");
  kwargs.update({{"beta2_decay", rule.Number("beta2_decay")},
                 {"eps", {rule.Number("epsilon1"), rule.Number("epsilon2")}},
                 {"d", rule.Number("clip_threshold")}});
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
      chain.push_back(Call("torch.nn.utils.clip_grad_value_", {{"clip_value", step.Number("limit")}}));
    } else if (step.kind == "clip_global_norm") {
      chain.push_back(Call("torch.nn.utils.clip_grad_norm_", {{"max_norm", step.Number("limit")}}));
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
