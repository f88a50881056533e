#include <cmath>

#include "converters/optax/config.h"

namespace onnx_resume::optax {
namespace {

constexpr const char* kTarget = "optax";

Json Optax(std::string_view name, Json kwargs = {}) { return Call(absl::StrCat("optax.", name), std::move(kwargs)); }

// Null if optax has none.
Json Schedule(double rate, const Spec& spec) {
  const double steps = spec.NumberOr("steps", 0);
  if (spec.kind == "exponential") {
    return Optax("exponential_decay", {{"init_value", rate},
                                       {"transition_steps", steps},
                                       {"decay_rate", spec.NumberOr("factor", 0)},
                                       {"staircase", spec.Is("staircase", true)}});
  }
  if (spec.kind == "polynomial" && !spec.Is("cycle", true)) {
    return Optax("polynomial_schedule", {{"init_value", rate},
                                         {"end_value", spec.NumberOr("end", 0)},
                                         {"power", spec.NumberOr("power", 0)},
                                         {"transition_steps", steps}});
  }
  if (spec.kind == "cosine" && spec.Has("warmup_target")) {
    const double peak = spec.NumberOr("warmup_target", 0);
    return Optax("warmup_cosine_decay_schedule", {{"init_value", rate},
                                                  {"peak_value", peak},
                                                  {"warmup_steps", spec.NumberOr("warmup_steps", 0)},
                                                  {"decay_steps", spec.NumberOr("warmup_steps", 0) + steps},
                                                  {"end_value", peak * spec.NumberOr("alpha", 0)}});
  }
  if (spec.kind == "cosine")
    return Optax("cosine_decay_schedule",
                 {{"init_value", rate}, {"decay_steps", steps}, {"alpha", spec.NumberOr("alpha", 0)}});
  if (spec.kind != "piecewise") return {};
  Json kwargs = {{"schedules", Json::array({Optax("constant_schedule", {{"value", rate}})})},
                 {"boundaries", Json::array()}};
  for (const double value : spec.Numbers("values"))
    kwargs["schedules"].push_back(Optax("constant_schedule", {{"value", value}}));
  for (const double boundary : spec.Numbers("boundaries")) kwargs["boundaries"].push_back(WholeSteps(boundary) + 1);
  return Optax("join_schedules", kwargs);
}

Json Rate(Recipe& recipe) {
  Json rate = recipe.group.rate.base;
  for (const Spec& spec : recipe.group.rate.schedules) {
    const Json schedule = rate.is_number() ? Schedule(recipe.group.rate.base, spec) : Json();
    if (schedule.is_null()) {
      recipe.Drop(spec, kTarget);
    } else {
      rate = schedule;
    }
  }
  return Optax("scale_by_learning_rate", {{"learning_rate", rate}});
}

// Null for plain gradients.
Json Scaling(Recipe& recipe) {
  const Spec& rule = recipe.rule();
  const std::string& kind = rule.kind;
  Json moments = {
      {"b1", rule.NumberOr("beta1", 0)}, {"b2", rule.NumberOr("beta2", 0)}, {"eps", rule.NumberOr("epsilon", 0)}};
  if (kind == "sgd" || kind == "momentum") return {};
  if (kind == "adam" || kind == "lamb" || kind == "radam") {
    recipe.ExpectEpsilonAt("corrected", kTarget);
    if (rule.Is("amsgrad", true) && !rule.Is("amsgrad_of", "corrected"))
      recipe.Differs("amsgrad: optax takes the maximum after bias correction, and only in Adam");
    if (kind == "radam") moments["threshold"] = rule.NumberOr("threshold", 0);
    return Optax(kind == "radam"            ? "scale_by_radam"
                 : rule.Is("amsgrad", true) ? "scale_by_amsgrad"
                                            : "scale_by_adam",
                 moments);
  }
  if (kind == "nadam") {
    const bool schedule_is_over = std::pow(0.96, rule.NumberOr("momentum_decay", 0)) < 1e-9;
    if (!schedule_is_over) recipe.Differs("nadam: optax has no momentum schedule");
    moments["nesterov"] = true;
    return Optax("scale_by_adam", moments);
  }
  if (kind == "adamax") {
    recipe.ExpectEpsilonAt("max", kTarget);
    return Optax("scale_by_adamax", moments);
  }
  if (kind == "adagrad") {
    const auto [start, epsilon] = recipe.AdagradFor("inside", kTarget);
    return Optax("scale_by_rss", {{"initial_accumulator_value", start}, {"eps", epsilon}});
  }
  if (kind == "rmsprop") {
    return Optax(rule.Is("centered", true) ? "scale_by_stddev" : "scale_by_rms",
                 {{"decay", rule.NumberOr("rho", 0)},
                  {"eps", rule.NumberOr("epsilon", 0)},
                  {"eps_in_sqrt", rule.Is("epsilon_at", "inside")}});
  }
  if (kind == "adadelta")
    return Optax("scale_by_adadelta", {{"rho", rule.NumberOr("rho", 0)}, {"eps", rule.NumberOr("epsilon", 0)}});
  if (kind == "lion")
    return Optax("scale_by_lion", {{"b1", rule.NumberOr("beta1", 0)}, {"b2", rule.NumberOr("beta2", 0)}});
  recipe.RefuseRule(kTarget);
}

}  // namespace

Json WriteConfig(Recipe& recipe) {
  Json chain = Json::array();
  if (recipe.loss_scale) recipe.Drop({"loss scale"}, kTarget);
  for (const Spec& step : recipe.steps) {
    if (step.kind == "clip_value") {
      chain.push_back(Optax("clip", {{"max_delta", step.NumberOr("limit", 0)}}));
    } else if (step.kind == "clip_global_norm") {
      chain.push_back(Optax("clip_by_global_norm", {{"max_norm", step.NumberOr("limit", 0)}}));
    } else {
      recipe.Drop(step, kTarget);
    }
  }

  // Where the decay stands in the chain gives its kind. After the rate, updates have changed sign.
  const Spec& rule = recipe.rule();
  const bool trace_last = rule.Has("momentum") && rule.Is("rate_in_buffer", true);
  const std::string own = recipe.group.decay ? recipe.group.decay->kind : "";
  const std::string kind = own == "rate_scaled" && trace_last ? "plain" : own;
  const auto decay_if = [&](const char* place, double sign) {
    if (kind == place)
      chain.push_back(Optax("add_decayed_weights", {{"weight_decay", sign * recipe.DecayAs(kind, kTarget)}}));
  };
  const Json trace = Optax("trace", {{"decay", rule.NumberOr("momentum", 0)}, {"nesterov", rule.Is("nesterov", true)}});
  if (rule.Has("dampening")) recipe.Differs("dampening: optax has none, so it is left out");

  decay_if("coupled", 1);
  if (const Json scaling = Scaling(recipe); !scaling.is_null()) chain.push_back(scaling);
  if (rule.kind == "lamb") {
    if (rule.Has("weight_decay"))
      chain.push_back(Optax("add_decayed_weights", {{"weight_decay", rule.NumberOr("weight_decay", 0)}}));
    if (!own.empty()) recipe.Differs("weight_decay: the source takes the trust ratio after it, and optax before");
    chain.push_back(Optax("scale_by_trust_ratio"));
  }
  if (rule.Has("momentum") && !trace_last) chain.push_back(trace);
  decay_if("rate_scaled", 1);
  chain.push_back(Rate(recipe));
  if (trace_last) chain.push_back(trace);
  decay_if("plain", -1);
  return {{"dialect", kTarget}, {"chain", chain}};
}

}  // namespace onnx_resume::optax
