#include "base/refusal.h"
#include "onnx_ext/expansion/standard_optimizers.h"
#include "onnx_ext/run/foreign_run.h"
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

}  // namespace

Run DescribeRun(const Model& model) {
  const Json manifest = ReadManifest(model);
  return manifest.is_null() ? DescribeForeign(model).run : OwnRun(manifest, model);
}

}  // namespace onnx_resume
