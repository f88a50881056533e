#include "converters/torch/state_dicts.h"

#include <absl/strings/numbers.h>

#include "base/refusal.h"
#include "converters/torch/optimizer/classes.h"
#include "converters/torch/optimizer/schedule_free.h"

namespace onnx_resume::torch {
namespace {

void WriteSlots(const OptimizerClass& type, const Parameter& parameter, int64_t steps, SaveWriter& out) {
  out.Dict([&] {
    if (type.counts_steps() && !type.is_schedule_free()) {
      out.Text("step");
      const bool is_number = type.module != "torch.optim" || type.name == "SparseAdam";
      is_number ? out.Value(steps) : out.Value(Tensor::Scalar(DType::kFloat32, static_cast<double>(steps)));
    }
    for (const auto& [slot, tensor] : parameter.slots) {
      if (slot == "average" || IsKeptInGroup(slot)) continue;
      const std::string& name = type.slots.at(slot);
      Shape shape = tensor.shape();
      if (name == "row_var" || name == "col_var") shape.insert(shape.end() - (name == "col_var"), 1);
      out.Text(name);
      out.Value(shape == tensor.shape() ? tensor : tensor.Reshaped(shape));
    }
  });
}

}  // namespace

void WriteWeights(const Run& run, const Json& names, SaveWriter& out) {
  out.Dict([&] {
    for (size_t index = 0; index < names.size(); ++index) {
      if (names[index].empty()) continue;
      const size_t storage = out.AddStorage(run.parameters.at(index).value);
      for (const Json& name : names[index]) {
        out.Value(name);
        out.View(storage);
      }
    }
  });
}

std::optional<Run> Averaged(Run run) {
  bool has_average = false;
  for (Parameter& parameter : run.parameters) {
    if (!parameter.slots.contains("average")) continue;
    parameter.value = parameter.slots["average"];
    has_average = true;
  }
  return has_average ? std::optional(std::move(run)) : std::nullopt;
}

void WriteOptimizer(const Run& run, const Json& layout, SaveWriter& out) {
  const OptimizerClass* type = FindOptimizerClass(TextMember(layout, "class"));
  if (!type) Refuse(Corrupt("the manifest names an unknown optimizer class. Upgrade onnx-resume."));
  std::map<size_t, int64_t> counts;
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Group& group : optimizer.groups) {
      for (const size_t index : group.parameters) {
        counts[index] = optimizer.count - run.parameters[index].missed_updates;
        // SGD does not dampen its first step, which it tells by the absence of a buffer.
        if (counts[index] == 0 && group.rule.NumberOr("dampening", 0) != 0) counts.erase(index);
      }
    }
  }
  out.Dict([&] {
    out.Text("state");
    out.Dict([&] {
      for (const Json& entry : layout.at("state")) {
        const Parameter& parameter = run.parameters.at(entry.at(1));
        if (parameter.slots.empty() || !counts.contains(entry[1].get<size_t>())) continue;
        const int64_t steps = counts.at(entry[1]);
        int64_t number = 0;
        out.Value(absl::SimpleAtoi(entry[0].get<std::string>(), &number) ? Json(number) : entry[0]);
        WriteSlots(*type, parameter, steps, out);
      }
    });
    out.Text("param_groups");
    out.Value(layout.at("param_groups"));
  });
}

Json SchedulerStates(const Json& layout) {
  Json states = Json::array();
  for (const Json& optimizer : layout.at("optimizers"))
    states.insert(states.end(), optimizer["schedulers"].begin(), optimizer["schedulers"].end());
  return states;
}

Json ScalerState(const LossScale& scale) {
  return {{"scale", scale.scale},
          {"growth_factor", scale.growth_factor},
          {"backoff_factor", scale.backoff_factor},
          {"growth_interval", scale.growth_steps},
          {"_growth_tracker", scale.good_steps}};
}

}  // namespace onnx_resume::torch
