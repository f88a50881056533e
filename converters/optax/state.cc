#include "converters/optax/state.h"

#include <algorithm>
#include <set>

#include "base/refusal.h"
#include "converters/config/config.h"
#include "converters/config/options.h"
#include "converters/optax/classes.h"
#include "converters/optax/config.h"
#include "optimizers/schedules.h"
#include "optimizers/update.h"

namespace onnx_resume::optax {
namespace {

constexpr double kNever = 1e30;

struct Field {
  std::string name;
  double sign = 1;
};

Field FieldOf(const Spec& rule, const std::string& slot) {
  const auto& fields = ClosestClass(Transformations(), FirstLinkOf(rule))->slots;
  if (fields.contains(slot)) return {fields.at(slot)};
  // After the rate, updates have changed sign. Our RMSprop's momentum has not.
  return {slot == "momentum" ? "trace" : "", rule.kind == "rmsprop" && rule.Flag("rate_in_buffer") ? -1.0 : 1.0};
}

// No other dialect has Optax's Adafactor, so `convert` does not read it. Here plain SGD holds its place in the chain.
Recipe ReadRecipe(Json chain) {
  if (chain.empty() || TextMember(chain.back(), "name") != "optax.adafactor") return ReadConfig(chain);
  Config c(Member(chain.back(), "kwargs"));
  c.RequireOff({"momentum", "decay_offset"});
  if (c.Mentions("clipping_threshold") && !c.Has("clipping_threshold")) c.Set("clipping_threshold", kNever);
  Spec rule = FindEntry(Transformations(), "adafactor")->Read(c);
  if (!c.Flag("factored", true)) rule.settings["least_factored"] = kNever;
  const Json rate = c.Has("learning_rate") ? c.Get("learning_rate") : Json(1);
  c.Finish();
  chain.back() = {{"name", "optax.sgd"}, {"kwargs", {{"learning_rate", rate}}}};
  Recipe recipe = ReadConfig(chain);
  if (recipe.group.decay || recipe.rule().kind != "sgd")
    Refuse(Unsupported("only clipping may come before adafactor."));
  recipe.group.rule = rule;
  return recipe;
}

}  // namespace

void AddChain(const Chain& given, Run& run) {
  const auto& [chain, weights, count, fields, no_decay, undecayed, schedule] = given;
  Recipe recipe = At("the recipe", [&] { return ReadRecipe(chain); });
  recipe.group.rate = schedule ? Scheduled{1, {*schedule}} : UnderXla(recipe.group.rate);
  const std::string suffix = run.optimizers.empty() ? "" : absl::StrCat("_", run.optimizers.size());
  Optimizer& optimizer = run.optimizers.emplace_back("optimizer" + suffix, count, recipe.steps);
  std::array<std::vector<size_t>, 2> members;
  Globs exempt("no_decay", no_decay);
  for (const size_t index : weights)
    members[exempt.MatchAny({run.parameters.at(index).name}) || undecayed.contains(index)].push_back(index);
  exempt.RequireAllUsed();
  optimizer.groups = GroupsByDecay(recipe.group, members[0], members[1]);
  for (Group& group : optimizer.groups) group.name += suffix;
  std::set<std::string> used;
  // Adafactor's state has all three for each weight, with placeholders.
  if (recipe.rule().kind == "adafactor") used = {"v_row", "v_col", "v"};
  // A momentum of 0 keeps a trace, and never reads it.
  for (const Json& link : chain) {
    const Json& momentum =
        Member(Member(link, "kwargs"), TextMember(link, "name") == "optax.trace" ? "decay" : "momentum");
    if (momentum == 0) used.insert("trace");
  }
  for (size_t i = 0; i < weights.size(); ++i) {
    Parameter& parameter = run.parameters[weights[i]];
    for (const SlotSpec& slot : SlotsOf(optimizer, recipe.group, parameter.value.shape())) {
      const auto [name, sign] = FieldOf(recipe.rule(), slot.name);
      if (!name.empty() && !fields.contains(name))
        Refuse(Invalid("the recipe needs '", name, "', which the state lacks. Name the transformations that made it."));
      used.insert(name);
      parameter.slots[slot.name] = name.empty() ? Tensor::Scalar(DType::kFloat32, NadamProduct(recipe.rule(), count))
                                                : fields.at(name).at(i).Affine(sign, 0);
    }
  }
  for (const auto& [name, tensors] : fields) {
    if (!used.contains(name))
      Refuse(Invalid("the state has '", name, "', which the recipe does not. Name the transformations that made it."));
  }
}

Json StockPlan(const Run& run) {
  if (std::ranges::any_of(run.parameters, [](const Parameter& each) { return each.sparse_rows.has_value(); })) {
    Refuse(
        Unsupported("the source updates an embedding row by row, and JAX gives only dense gradients. Resume in "
                    "PyTorch, in Keras on TensorFlow, or with `train`."));
  }
  if (!HasOnePlainGroup(run)) return nullptr;
  if (const Scheduled& rate = run.optimizers[0].groups[0].rate; UnderXla(rate) != rate) return nullptr;
  const Optimizer& optimizer = run.optimizers[0];
  Recipe recipe{optimizer.groups[0], optimizer.steps, run.loss_scale};
  Spec& rule = recipe.group.rule;
  const bool raw_epsilon = rule.Is("epsilon_at", "raw");
  if (raw_epsilon) rule.settings["epsilon_at"] = "corrected";
  const auto config = Attempt([&] { return WriteConfig(recipe); });
  if (!config.ok() || !recipe.differences.empty()) return nullptr;
  Json plan = {{"chain", Member(*config, "chain")}, {"fields", Json::object()}};
  for (Json& link : plan["chain"]) link["raw_epsilon"] = raw_epsilon && link["kwargs"].contains("eps");
  for (const SlotSpec& slot : SlotsOf(optimizer, recipe.group, {})) {
    if (const auto [name, sign] = FieldOf(rule, slot.name); !name.empty())
      plan["fields"][name] = Json::array({slot.name, sign});
  }
  return plan;
}

}  // namespace onnx_resume::optax
