#include <cmath>

#include "base/refusal.h"
#include "onnx_ext/expansion/standard_optimizers.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/run_file.h"

namespace onnx_resume {
namespace {

using Initializers = std::map<std::string, const Tensor*>;

// The group that a standard node of ours belongs to is known by its last slot.
void TakeStandardAttributes(const Graph& algorithm, const std::function<double(float)>& widen, Run& run) {
  std::map<std::string, Group*> group_of_slot;
  for (Optimizer& optimizer : run.optimizers) {
    for (Group& group : optimizer.groups) {
      for (const size_t index : group.parameters) {
        const Parameter& parameter = run.parameters[index];
        for (const auto& [slot, tensor] : parameter.slots) group_of_slot[SlotName(parameter, slot)] = &group;
      }
    }
  }
  std::map<const Group*, StandardOptimizer> first_of;
  for (const Node& node : algorithm.nodes) {
    if (!IsStandardOptimizer(node) || node.inputs.empty() || !group_of_slot.contains(node.inputs.back())) continue;
    const StandardOptimizer written = ReadStandardOptimizer(node, widen);
    Group& group = *group_of_slot[node.inputs.back()];
    const auto [first, is_first] = first_of.emplace(&group, written);
    run.update_edited |= written.rule.kind != group.rule.kind || written.rule != first->second.rule ||
                         written.coupled_decay != 0 || written.decay_after != 0 || written.rate_decay != 0;
    if (!is_first || written.rule.kind != group.rule.kind) continue;
    for (const auto& [key, setting] : written.rule.settings) {
      if (key != "dampening") group.rule.settings[key] = setting;
    }
    // The node holds 1 - dampening, whose rounding is no edit.
    if (const float beta = node.Get("beta", 1.0F);
        node.op == "Momentum" && beta != static_cast<float>(1 - group.rule.Number("dampening")))
      group.rule.settings["dampening"] = 1 - widen(beta);
  }
}

Run OwnRun(const Json& manifest, const Model& model) {
  Run run = RunFromManifest(manifest, model);
  const std::string described = SettingsText(run);
  const Initializers initializers = InitializersOf(model);
  ForEachHyperparameter(run, [&](const std::string& name, double& value) {
    const auto found = initializers.find(name);
    if (found != initializers.end() && static_cast<float>(value) != found->second->Item())
      value = found->second->Item();
  });
  TakeStandardAttributes(model.training.at(0).algorithm, Widener(manifest), run);
  run.source.settings_edited |= SettingsText(run) != described;
  return run;
}

// An initializer or a constant, perhaps behind the `+ 1` that advances a counter.
std::optional<double> StoredNumber(const std::string& name, const Graph& graph, const Initializers& initializers,
                                   bool counter) {
  if (initializers.contains(name)) return initializers.at(name)->Item();
  for (const Node& node : graph.nodes) {
    if (node.outputs != Strings{name}) continue;
    if (node.op == "Constant" && node.attributes.contains("value")) return node.Get<Tensor>("value").Item();
    if (counter && node.op == "Add") return StoredNumber(node.inputs.at(0), graph, initializers, false);
  }
  return std::nullopt;
}

Run ForeignRun(const Model& model) {
  const Model joined = Concatenated(model);
  const Initializers initializers = InitializersOf(joined);
  Run run{.source = {.format = "ONNX without a manifest", .written_by = model.producer}};
  std::map<std::string, size_t> index_of;
  for (const auto& [name, tensor] : model.graph.initializers) {
    index_of[name] = run.parameters.size();
    run.parameters.push_back({name, tensor});
  }
  for (const Node& node : joined.graph.nodes) {
    if (!IsStandardOptimizer(node)) continue;
    const StandardOptimizer standard = ReadStandardOptimizer(node, [](float number) { return number; });
    Optimizer& optimizer = run.optimizers.emplace_back(absl::StrCat("optimizer_", run.optimizers.size()));
    optimizer.count = static_cast<int64_t>(StoredNumber(node.inputs[1], joined.graph, initializers, true).value_or(0));
    run.step = std::max(run.step, optimizer.count);
    const std::optional<double> rate = StoredNumber(node.inputs[0], joined.graph, initializers, false);
    if (!rate) run.Assume("The graph computes the learning rate; `train` follows it, but it is not shown here.");
    if (standard.decay_after != 0)
      run.Assume("The graph has norm_coefficient_post; `train` follows it, but it is not shown here.");

    Group& group = optimizer.groups.emplace_back(optimizer.name, standard.rule, Scheduled{rate.value_or(NAN)});
    if (standard.rate_decay != 0)
      group.rate.schedules = {{"inverse_time", {{"steps", 1.0}, {"factor", standard.rate_decay}}}};
    if (standard.coupled_decay != 0) group.decay = {"coupled", {standard.coupled_decay}};
    for (size_t w = 0; w < standard.weight_count; ++w) {
      const auto weight = index_of.find(node.inputs[2 + w]);
      if (weight == index_of.end()) continue;
      group.parameters.push_back(weight->second);
      for (size_t s = 0; s < standard.slots.size(); ++s) {
        const auto slot = initializers.find(node.inputs[2 + (2 + s) * standard.weight_count + w]);
        if (slot != initializers.end()) run.parameters[weight->second].slots[standard.slots[s]] = *slot->second;
      }
    }
  }
  if (run.optimizers.empty())
    run.Assume("The graph updates its weights without a standard optimizer; `train` follows it as written.");
  return run;
}

}  // namespace

Run DescribeRun(const Model& model) {
  const Json manifest = ReadManifest(model);
  return manifest.is_null() ? ForeignRun(model) : OwnRun(manifest, model);
}

}  // namespace onnx_resume
