#include "converters/optax/traced.h"

#include <absl/strings/str_join.h>

#include <ranges>

#include "converters/jaxpr/program.h"
#include "optimizers/custom_rule.h"

namespace onnx_resume::optax {
namespace {

// A group declares its slots by the shape of the weight, so weights of one shape with other state go apart.
std::vector<Group> GroupsBySlots(const std::vector<size_t>& weights, const Spec& rule, const Run& run) {
  std::vector<Group> groups;
  std::vector<std::map<std::string, std::string>> declared;
  for (const size_t index : weights) {
    const Parameter& parameter = run.parameters[index];
    const std::string shape = ShapeText(parameter.value.shape());
    const std::string own = DeclarationsOf(parameter.slots, parameter.value.shape());
    size_t at = 0;
    while (at < groups.size() && declared[at].emplace(shape, own).first->second != own) ++at;
    if (at == groups.size()) {
      groups.push_back({.name = absl::StrCat("group_", at), .rule = rule});
      declared.push_back({{shape, own}});
    }
    groups[at].parameters.push_back(index);
  }
  for (size_t i = 0; i < groups.size(); ++i)
    groups[i].rule.settings["slots"] = absl::StrJoin(declared[i], ";", absl::PairFormatter(" "));
  return groups;
}

}  // namespace

void AddTraced(const Json& traced, const Input& input, Run& run) {
  const std::vector<size_t> weights = traced.at("weights");
  Optimizer& optimizer = run.optimizers.emplace_back("optimizer", run.step);
  for (const Json& leaf : traced.at("state")) {
    StateTensors& owner = leaf.contains("weight") ? run.parameters[weights.at(leaf["weight"])].slots : optimizer.state;
    owner[leaf.at("name")] = input.TensorAt(leaf.at("tensor"));
  }
  Spec rule{kTracedRule,
            {{"name", TextMember(traced, "name")}, {kSharedState, DeclarationsOf(optimizer.state, std::nullopt)}}};
  if (traced.at("takes_nan") == true) rule.settings[kTakesNaN] = true;
  optimizer.groups = GroupsBySlots(weights, rule, run);

  std::map<size_t, size_t> call_of;
  for (const size_t index : optimizer.groups | std::views::transform(&Group::parameters) | std::views::join)
    call_of.emplace(index, call_of.size());
  std::vector<ValueInfo> inputs;
  Strings outputs;
  const auto declare = [&](const std::string& name, const Tensor& tensor) {
    inputs.push_back({name, {tensor.dtype(), tensor.shape()}});
    if (!name.starts_with("gradient_")) outputs.push_back("next_" + name);
  };
  for (const char* kind : {"weight_", "gradient_"}) {
    for (const size_t index : weights) declare(absl::StrCat(kind, call_of[index]), run.parameters[index].value);
  }
  for (const Json& leaf : traced["state"]) {
    const std::string owner =
        leaf.contains("weight") ? absl::StrCat("slot_", call_of[weights[leaf["weight"]]]) : "shared";
    declare(owner + "_" + TextMember(leaf, "name"), input.TensorAt(leaf["tensor"]));
  }
  optimizer.groups.at(0).rule.settings["function"] =
      At("the optimizer", [&] { return jaxpr::FunctionOf(traced.at("graph"), input.tensors, inputs, outputs); });
}

}  // namespace onnx_resume::optax
