#include <algorithm>
#include <cmath>

#include "converters/torch/config.h"
#include "converters/torch/optimizer/classes.h"
#include "converters/torch/optimizer/schedulers.h"

namespace onnx_resume::torch {
namespace {

// Whether torch's constructor would take the arguments: its counts are whole, and its factors are not 0 or infinite.
bool CanBeMade(const SchedulerClass& type, const Spec& spec, double rate) {
  const Json kwargs = type.Write(spec, &rate);
  const auto is_fraction = [&](const Argument& argument) {
    return (argument.traits & Argument::kWhole) && Member(kwargs, argument.theirs).is_number_float();
  };
  return std::ranges::none_of(type.arguments, is_fraction) && Member(kwargs, "start_factor") != 0 &&
         std::ranges::all_of(Member(kwargs, "gamma"), [](double gamma) { return std::isfinite(gamma); });
}

// `peak` is the optimizer's lr, which a scheduler can only scale down.
void AddSchedulers(Recipe& recipe, const Spec& spec, double& peak, Json& schedulers) {
  double rate = recipe.group.rate.base;
  const SchedulerClass* type =
      ClosestClass(SchedulerClasses(), spec, [&](const SchedulerClass& each) { return CanBeMade(each, spec, rate); });
  if (!type) return recipe.Drop(spec.kind);
  const Json kwargs = recipe.Write(*type, spec, &rate);
  if (rate != recipe.group.rate.base) peak = rate;
  if (kwargs.contains("T_max") && !spec.Has("warmup_target"))
    recipe.Differs("cosine: torch's CosineAnnealingLR rises again after T_max");
  const std::string name = absl::StrCat("torch.optim.lr_scheduler.", type->name);
  if (!kwargs.contains("milestones")) return schedulers.push_back(Call(name, kwargs));
  // Each has only one factor.
  for (size_t i = 0; i < std::min(kwargs["milestones"].size(), kwargs["gamma"].size()); ++i)
    schedulers.push_back(
        Call(name, {{"milestones", Json::array({kwargs["milestones"][i]})}, {"gamma", kwargs["gamma"][i]}}));
}

Json OptimizerCall(Recipe& recipe, const Spec& rule, double rate) {
  const bool wants_decoupled = recipe.group.decay && recipe.group.decay->kind != "coupled";
  const OptimizerClass* type = ClosestClass(OptimizerClasses(), rule, [&](const OptimizerClass& each) {
    return each.converts && each.name != (wants_decoupled ? "Adam" : "AdamW");
  });
  if (!type) recipe.RefuseRule();
  Json kwargs = {{"lr", rate}};
  kwargs.update(recipe.Write(*type, rule));
  const Argument* option = wants_decoupled ? type->FindArgument("decoupled_weight_decay") : nullptr;
  if (recipe.group.decay && type->decay.empty()) recipe.Differs(kAdafactorCaveat);
  if (!rule.Has("weight_decay"))
    kwargs["weight_decay"] = recipe.DecayAs(option || type->decay != "coupled" ? "rate_scaled" : "coupled");
  if (option && option->fallback != true) kwargs["decoupled_weight_decay"] = true;
  return Call(type->FullName(), kwargs);
}

}  // namespace

Json WriteConfig(Recipe& recipe) {
  recipe.target = "torch";
  Json chain = Json::array();
  if (const std::optional<LossScale> scale = recipe.loss_scale; scale && scale->growth_steps > 0) {
    chain.push_back(
        Call("torch.amp.GradScaler", {{"init_scale", scale->scale}, {"growth_interval", scale->growth_steps}}));
    if (scale->count_skipped_steps)
      recipe.Differs("loss scale: only Keras 2 counts a skipped step and keeps the scale at 1 or more");
    if (!scale->count_skipped_steps && !recipe.has_constant_rate())
      recipe.Differs("loss scale: a torch scheduler also advances on a skipped step");
  } else if (scale) {
    recipe.Drop("static loss scale");
  }
  for (const Spec& step : recipe.steps) {
    const StockClass* type = ClosestClass(ClippingFunctions(), step);
    type ? chain.push_back(Call(absl::StrCat("torch.nn.utils.", type->name), recipe.Write(*type, step)))
         : recipe.Drop(step.kind);
  }

  Spec rule = recipe.rule();
  double peak = recipe.group.rate.base;
  Json schedulers = Json::array();
  // Adagrad has this one schedule in itself.
  const StockClass rate_decay{"lr_decay", {"inverse_time"}, {{"steps", "steps"}, {"factor", "factor"}}};
  for (const Spec& schedule : recipe.group.rate.schedules) {
    if (rule.Is("rate_decay", 0.0) && rate_decay.DistanceTo(schedule)) {
      rule.settings["rate_decay"] = schedule.Number("factor") / schedule.Number("steps");
    } else {
      AddSchedulers(recipe, schedule, peak, schedulers);
    }
  }
  chain.push_back(OptimizerCall(recipe, rule, peak));
  chain.insert(chain.end(), schedulers.begin(), schedulers.end());
  return {{"dialect", recipe.target}, {"chain", chain}};
}

}  // namespace onnx_resume::torch
