#include "plugin/api/host_run.h"

#include <algorithm>

#include "base/refusal.h"
#include "converters/config/options.h"
#include "converters/convert.h"
#include "optimizers/update.h"
#include "optimizers/validate.h"

namespace onnx_resume {

size_t HostRun::IndexOf(const std::string& parameter) const {
  if (!index_of_.contains(parameter)) Refuse(Invalid("there is no parameter '", parameter, "'. Add it first."));
  return index_of_.at(parameter);
}

void HostRun::AddParameter(const std::string& name, const Tensor& value) {
  if (name.empty() || !index_of_.emplace(name, run_.parameters.size()).second)
    Refuse(Invalid("the name '", name, "' is empty or taken. Give each parameter its own."));
  run_.parameters.push_back({name, value});
}

void HostRun::AddGroup(const Json& optimizer, const Strings& parameters) {
  Recipe recipe = RecipeOfOption(WithSettingsInPlace(optimizer));
  RequireUsableSettings(recipe.group);
  for (const std::string& name : parameters) recipe.group.parameters.push_back(IndexOf(name));
  if (run_.optimizers.empty()) run_.optimizers.push_back({"optimizer", 0, recipe.steps});
  Optimizer& only = run_.optimizers[0];
  if (only.steps != recipe.steps)
    Refuse(Invalid("clipping and the like apply to all groups at once. Give each group the same."));
  recipe.group.name = only.groups.empty() ? only.name : absl::StrCat(only.name, "/group_", only.groups.size());
  only.groups.push_back(recipe.group);
  if (recipe.loss_scale) run_.loss_scale = recipe.loss_scale;
}

void HostRun::AddSlot(const std::string& parameter, const std::string& slot, const Tensor& value) {
  run_.parameters[IndexOf(parameter)].slots[slot] = value;
}

void HostRun::SetStep(int64_t step) {
  if (step < 0) Refuse(Invalid("the step cannot be negative"));
  run_.step = step;
}

void HostRun::SetGraph(std::filesystem::path path, Json loss) {
  graph_ = std::move(path);
  loss_ = WithSettingsInPlace(std::move(loss), /*is_call=*/false);
}

Exported HostRun::Finish() const {
  if (run_.optimizers.empty()) Refuse(Invalid("the run has no group. Add one."));
  Run run = run_;
  StartFresh(run.optimizers[0], run.parameters);
  run.optimizers[0].count = run.step;
  const Run fresh = run;
  for (size_t i = 0; i < run.parameters.size(); ++i) {
    if (run.step > 0 || !run_.parameters[i].slots.empty()) run.parameters[i].slots = run_.parameters[i].slots;
    for (const auto& [slot, tensor] : run.parameters[i].slots) {
      if (!fresh.parameters[i].slots.contains(slot))
        Refuse(Invalid("the rule of ", run.parameters[i].name, " has no slot '", slot, "'."));
    }
  }
  return ExportRun(std::move(run), {.loss = loss_, .graph = graph_});
}

}  // namespace onnx_resume
