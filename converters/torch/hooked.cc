#include "converters/torch/hooked.h"

#include <algorithm>
#include <cmath>

#include "base/refusal.h"
#include "converters/torch/config.h"
#include "converters/torch/optimizer/classes.h"
#include "converters/torch/stock_layout.h"

namespace onnx_resume::torch {
namespace {

// Stands in for a rate of 0, which a momentum cannot be divided by.
constexpr double kLeastRate = 1e-20;

bool DecaysByHook(const Group& group) {
  const bool can_decouple = ClosestClass(OptimizerClasses(), group.rule, [](const OptimizerClass& type) {
    return type.FindArgument("decoupled_weight_decay") != nullptr;
  });
  return group.decay && group.decay->kind != "coupled" && !(group.decay->kind == "rate_scaled" && can_decouple);
}

bool HoldsRate(const Spec& rule) { return rule.Is("rate_in_buffer", true) && rule.Has("momentum"); }

// The slot that takes epsilon in, and its decay, where torch has no place for epsilon.
std::optional<std::pair<std::string, double>> EpsilonSlot(const Spec& rule) {
  if (rule.kind == "rmsprop" && rule.Is("epsilon_at", "inside")) return {{"v", rule.Number("rho")}};
  if (rule.kind == "adamax" && !rule.Is("epsilon_at", "max")) return {{"u", rule.Number("beta2")}};
  if (rule.kind == "adagrad" && rule.Is("epsilon_at", "inside")) return {{"accumulator", 1}};
  return std::nullopt;
}

// 1 if torch's epsilon must be divided by sqrt(1 - beta2^t), and -1 if it must be multiplied.
int EpsilonPower(const Spec& rule) {
  const bool raw = rule.Is("epsilon_at", "raw");
  return rule.kind == "adam" && raw ? 1 : rule.kind == "radam" && !raw ? -1 : 0;
}

// The class and options for what is left when the hook and the scheduler have taken their share. Null if none.
Json StockCall(Group group) {
  Spec& rule = group.rule;
  const auto slot = EpsilonSlot(rule);
  if ((group.decay && !group.decay->amount.schedules.empty()) || (slot && slot->second == 0)) return nullptr;
  if (DecaysByHook(group)) group.decay.reset();
  // Adamax still adds its own to the gradient, which is the other side of its maximum.
  if (slot && rule.kind != "adamax") rule.settings["epsilon"] = rule.kind == "adagrad" ? kNegligibleEpsilon : 0.0;
  if (slot || EpsilonPower(rule) != 0)
    rule.settings["epsilon_at"] = FindOptimizerClass(rule.kind)->fixed.Text("epsilon_at");
  rule.settings.erase("rate_in_buffer");
  group.rate.schedules.clear();
  Recipe recipe{group};
  const auto config = Attempt([&] { return WriteConfig(recipe); });
  return config.ok() && recipe.differences.empty() ? Member(*config, "chain").at(0) : Json();
}

// Adam without weight decay is also AdamW.
const OptimizerClass* CommonClass(const std::vector<Json>& calls) {
  const OptimizerClass* common = nullptr;
  for (const Json& call : calls) {
    if (!common || call["kwargs"]["weight_decay"] != 0) common = FindOptimizerClass(TextMember(call, "name"));
  }
  const auto fits = [&](const Json& call) {
    return call["name"] == common->FullName() ||
           (call["name"] == "torch.optim.Adam" && common->name == "AdamW" && call["kwargs"]["weight_decay"] == 0);
  };
  return std::ranges::all_of(calls, fits) ? common : nullptr;
}

Json Derived(const Run& run) {
  if (run.loss_scale) return nullptr;
  std::vector<Json> calls;
  bool hooked = false;
  for (const Group& group : run.optimizers[0].groups) {
    if (calls.emplace_back(StockCall(group)).is_null()) return nullptr;
    calls.back()["kwargs"]["maximize"] = group.maximize;
    const auto slot = EpsilonSlot(group.rule);
    hooked |= DecaysByHook(group) || (slot && slot->second != 1) || EpsilonPower(group.rule) != 0 ||
              (HoldsRate(group.rule) && !group.rate.schedules.empty());
  }
  const OptimizerClass* type = CommonClass(calls);
  if (!type) return nullptr;
  Json optimizer = {{"class", type->FullName()}};
  for (const Json& call : calls) optimizer["param_groups"].push_back(CompleteOptions(*type, call["kwargs"]));
  return {{"hooked", hooked}, {"optimizers", Json::array({optimizer})}};
}

}  // namespace

Json HookedPlan(const Run& run) {
  const auto is_special = [](const Parameter& parameter) { return parameter.constraint || parameter.sparse_rows; };
  if (run.optimizers.size() != 1 || std::ranges::any_of(run.parameters, is_special)) return nullptr;
  const Optimizer& optimizer = run.optimizers[0];
  const Json kept = KeptOptimizers(run);
  Json plan = kept.empty() ? Derived(run) : Json{{"hooked", false}, {"optimizers", kept}};
  if (plan.is_null()) return nullptr;
  plan.update({{"clips", Json::array()}, {"own_rule", !kept.empty()}, {"elementwise", true}});
  for (const Spec& step : optimizer.steps) {
    if (!step.kind.starts_with("clip")) return nullptr;
    plan["clips"].push_back(
        {{"kind", step.kind}, {"limit", step.Number("limit")}, {"epsilon", step.NumberOr("epsilon", 0)}});
  }
  for (Json& part : plan["optimizers"]) {
    const OptimizerClass* type = part.contains("places") ? nullptr : FindOptimizerClass(TextMember(part, "class"));
    // Python fills only the classes that it can compare with the user's.
    if (type && type->module != "torch.optim" && type->module != "transformers") return nullptr;
    if (type) part.update({{"slots", type->slots}, {"counts_steps", type->counts_steps()}});
    if (!type || type->name == "Muon" || type->name == "Adafactor") plan["elementwise"] = false;
    part.erase("state");
    for (Json& options : part["param_groups"]) {
      for (const char* key : {"params", "param_names", "foreach", "fused", "capturable", "differentiable"})
        options.erase(key);
    }
  }
  return plan;
}

Json BeforeStep(const Run& run, const Json& moment) {
  const Group& group = run.optimizers.at(0).groups.at(moment.at("group"));
  const Spec& rule = group.rule;
  const double rate = moment.at("lr");
  Json actions = {{"options", Json::object()}, {"slots", Json::object()}, {"forms", Json::object()}, {"weight", 1}};
  if (HoldsRate(rule)) {
    const double previous = std::max(moment.at("previous_lr").get<double>(), kLeastRate);
    actions["options"]["lr"] = std::max(rate, kLeastRate);
    actions["slots"]["momentum"] = {previous / std::max(rate, kLeastRate), 0};
    actions["forms"]["momentum"] = {(rule.kind == "momentum" ? -1 : 1) / previous, 0};
  }
  const double epsilon = rule.NumberOr("epsilon", 0);
  if (const auto slot = EpsilonSlot(rule)) {
    actions["slots"][slot->first] = {1, epsilon * (1 - slot->second) / slot->second};
    actions["forms"][slot->first] = {1, epsilon};
  }
  if (const int power = EpsilonPower(rule); power != 0) {
    actions["options"]["eps"] =
        epsilon * std::pow(1 - std::pow(rule.Number("beta2"), moment.at("updates").get<double>() + 1), -0.5 * power);
  }
  if (group.decay && DecaysByHook(group))
    actions["weight"] = 1 - group.decay->amount.base * (group.decay->kind == "plain" ? 1 : rate);
  return actions;
}

}  // namespace onnx_resume::torch
