#include "converters/optax/state.h"

#include <algorithm>

#include "converters/optax/config.h"
#include "converters/options.h"
#include "optimizers/support/refusal.h"
#include "optimizers/update.h"

namespace onnx_resume::optax {
namespace {

struct Field {
  std::string name;
  double sign = 1;
};

Field FieldOf(const Spec& rule, const std::string& slot) {
  static const std::map<std::string, std::string> names = {
      {"m", "mu"},     {"mean", "mu"}, {"v", "nu"}, {"u", "nu"}, {"v_max", "nu_max"}, {"accumulator", "sum_of_squares"},
      {"delta", "e_x"}};
  // After the rate, updates have changed sign. Our RMSprop's momentum has not.
  if (slot == "momentum")
    return rule.kind == "lion" ? Field{"mu"}
                               : Field{"trace", rule.kind == "rmsprop" && rule.Flag("rate_in_buffer") ? -1.0 : 1.0};
  return {slot == "v" && rule.kind == "adadelta" ? "e_g" : names.contains(slot) ? names.at(slot) : ""};
}

}  // namespace

Run RunOfState(const Json& chain, const std::vector<NamedTensor>& weights,
               std::map<std::string, std::vector<Tensor>> fields, int64_t count, const Strings& no_decay) {
  const Recipe recipe = At("the recipe", [&] { return ReadConfig(chain); });
  Run run{.step = count, .source = {{"framework", "optax"}, {"format", "live Optax"}}};
  Optimizer& optimizer = run.optimizers.emplace_back("optimizer", count, recipe.steps);
  std::array<std::vector<size_t>, 2> members;
  Globs exempt("no_decay", no_decay);
  for (const auto& [name, tensor] : weights) {
    members[exempt.MatchAny({name})].push_back(run.parameters.size());
    run.parameters.push_back({name, tensor});
  }
  exempt.RequireAllUsed();
  optimizer.groups = GroupsByDecay(recipe.group, members[0], members[1]);
  for (const SlotSpec& slot : SlotsOf(optimizer, recipe.group, {})) {
    const auto [name, sign] = FieldOf(recipe.rule(), slot.name);
    const auto field = fields.extract(name);
    if (!name.empty() && !field)
      Refuse(Invalid("the recipe needs '", name, "', which the state lacks. Name the transformations that made it."));
    for (size_t i = 0; i < weights.size(); ++i) {
      run.parameters[i].slots[slot.name] = name.empty()
                                               ? Tensor::Scalar(DType::kFloat32, NadamProduct(recipe.rule(), count))
                                               : field.mapped().at(i).Affine(sign, 0);
    }
  }
  if (!fields.empty())
    Refuse(Invalid("the state has '", fields.begin()->first,
                   "', which the recipe does not. Name the transformations that made it."));
  return run;
}

Json StockPlan(const Run& run) {
  if (std::ranges::any_of(run.parameters, [](const Parameter& each) { return each.sparse_rows.has_value(); })) {
    Refuse(
        Unsupported("the source updates an embedding row by row, and JAX gives only dense gradients. Continue in "
                    "PyTorch, in Keras on TensorFlow, or with `train`."));
  }
  if (!HasOnePlainGroup(run)) return nullptr;
  const Optimizer& optimizer = run.optimizers[0];
  Recipe recipe{optimizer.groups[0], optimizer.steps, run.loss_scale};
  Spec& rule = recipe.group.rule;
  const bool raw_epsilon = rule.Text("epsilon_at") == "raw";
  if (raw_epsilon) rule.settings["epsilon_at"] = "corrected";
  const auto config = Catching([&] { return WriteConfig(recipe); });
  if (!config.ok() || !recipe.differences.empty() || (rule.kind == "lamb" && !rule.Flag("trust_ratio")) ||
      (rule.kind == "radam" && rule.Flag("amsgrad")))
    return nullptr;
  Json plan = {{"chain", Member(*config, "chain")}, {"fields", Json::object()}};
  for (Json& link : plan["chain"]) link["raw_epsilon"] = raw_epsilon && link["kwargs"].contains("eps");
  for (const SlotSpec& slot : SlotsOf(optimizer, recipe.group, {})) {
    if (const auto [name, sign] = FieldOf(rule, slot.name); !name.empty())
      plan["fields"][name] = Json::array({slot.name, sign});
  }
  return plan;
}

}  // namespace onnx_resume::optax
