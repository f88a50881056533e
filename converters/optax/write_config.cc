#include "converters/optax/classes.h"
#include "converters/optax/config.h"

namespace onnx_resume::optax {
namespace {

Json Optax(std::string_view name, Json kwargs = {}) { return Call(absl::StrCat("optax.", name), std::move(kwargs)); }

Json WriteRate(Recipe& recipe) {
  Json rate = recipe.group.rate.base;
  for (const Spec& spec : recipe.group.rate.schedules) {
    const StockClass* type = rate.is_number() ? ClosestClass(ScheduleClasses(), spec) : nullptr;
    if (!type) {
      recipe.Drop(spec.kind);
      continue;
    }
    double start = rate;
    Json kwargs = recipe.Write(*type, spec, &start);
    if (kwargs.contains("schedules")) {
      for (Json& value : kwargs["schedules"]) value = Optax("constant_schedule", {{"value", value}});
    }
    rate = Optax(type->name, kwargs);
  }
  return Optax("scale_by_learning_rate", {{"learning_rate", rate}});
}

Json WriteTransformation(Recipe& recipe, const Spec& rule) {
  const Transformation* type =
      ClosestClass(Transformations(), rule, [](const Transformation& each) { return each.name != "adafactor"; });
  if (!type) recipe.RefuseRule();
  Json kwargs = recipe.Write(*type, rule);
  if (type->flag) kwargs[type->flag] = true;
  return Optax(type->name, kwargs);
}

}  // namespace

Spec FirstLinkOf(Spec rule) {
  if (rule.Is("trust_ratio", true)) {
    rule.kind = "adam";
    for (const char* key : {"trust_ratio", "weight_decay"}) rule.settings.erase(key);
  }
  if (rule.kind == "rmsprop") rule.settings.erase("momentum");
  rule.settings.erase("rate_in_buffer");
  return rule;
}

Json WriteConfig(Recipe& recipe) {
  recipe.target = "optax";
  Json chain = Json::array();
  if (recipe.loss_scale) recipe.Drop("loss scale");
  for (const Spec& step : recipe.steps) {
    const Transformation* type = ClosestClass(Transformations(), step);
    type ? chain.push_back(Optax(type->name, recipe.Write(*type, step))) : recipe.Drop(step.kind);
  }

  // Where the decay stands in the chain gives its kind. After the rate, updates have changed sign.
  const Spec& rule = recipe.rule();
  const bool trace_last = rule.Has("momentum") && rule.Is("rate_in_buffer", true);
  const std::string own = recipe.group.decay ? recipe.group.decay->kind : "";
  const std::string kind = own == "rate_scaled" && trace_last ? "plain" : own;
  const auto decay = [&](double amount) { chain.push_back(Optax("add_decayed_weights", {{"weight_decay", amount}})); };

  if (kind == "coupled") decay(recipe.DecayAs(kind));
  Json trace;
  if (rule.kind != "sgd") {
    const Json first = WriteTransformation(recipe, FirstLinkOf(rule));
    if (rule.kind != "momentum") chain.push_back(first);
    if (rule.Has("momentum"))
      trace = rule.kind == "momentum"
                  ? first
                  : WriteTransformation(recipe, {"momentum", {{"momentum", rule.Number("momentum")}}});
  }
  if (rule.Is("trust_ratio", true)) {
    if (rule.Has("weight_decay")) decay(rule.Number("weight_decay"));
    if (!own.empty()) recipe.Differs("weight_decay: the source takes the trust ratio after it, and optax before");
    chain.push_back(Optax("scale_by_trust_ratio"));
  }
  if (!trace.is_null() && !trace_last) chain.push_back(trace);
  if (kind == "rate_scaled") decay(recipe.DecayAs(kind));
  chain.push_back(WriteRate(recipe));
  if (trace_last) chain.push_back(trace);
  if (kind == "plain") decay(-recipe.DecayAs(kind));
  return {{"dialect", recipe.target}, {"chain", chain}};
}

}  // namespace onnx_resume::optax
