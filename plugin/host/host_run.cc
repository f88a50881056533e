#include "plugin/host/host_run.h"

#include <algorithm>

#include "base/refusal.h"
#include "converters/config/options.h"
#include "converters/convert.h"
#include "converters/sources.h"
#include "optimizers/custom_rule.h"
#include "optimizers/update.h"
#include "optimizers/validate.h"

namespace onnx_resume {
namespace {

constexpr const char* kFirstOptimizer = "optimizer";

std::string GroupName(const Optimizer& optimizer, size_t position) {
  return position == 0 ? optimizer.name : absl::StrCat(optimizer.name, "/group_", position);
}

// The state that is given must be what the rules keep: all of it or, before the first update, none.
void CompleteState(const std::string& owner, std::string_view noun, const std::vector<SlotSpec>& kept, bool is_new,
                   const Tensor& weight, StateTensors& given) {
  for (const auto& [key, tensor] : given) {
    if (!FindEntry(kept, key)) {
      Refuse(Invalid("the optimizer of ", owner, " has no ", noun, " '", key, "'. It has ",
                     kept.empty() ? "none" : EntryNames(kept), "."));
    }
  }
  if (!is_new || !given.empty()) return;
  for (const SlotSpec& tensor : kept) given[tensor.name] = tensor.Fresh(weight);
}

}  // namespace

size_t HostRun::IndexOf(const std::string& parameter) const {
  if (!index_of_.contains(parameter)) Refuse(Invalid("there is no parameter '", parameter, "'. Add it first."));
  return index_of_.at(parameter);
}

void HostRun::AddParameter(const std::string& name, const Tensor& value) {
  if (name.empty() || !index_of_.emplace(name, run_.parameters.size()).second)
    Refuse(Invalid("the name '", name, "' is empty or taken. Give each parameter its own."));
  run_.parameters.push_back({name, value});
}

void HostRun::SetLayout(const std::string& parameter, const std::string& layout) {
  Parameter& own = run_.parameters[IndexOf(parameter)];
  ValidateLayout({.name = own.name, .value = own.value, .layout = layout});
  own.layout = layout;
}

void HostRun::SetConstraint(const std::string& parameter, const Spec& constraint) {
  run_.parameters[IndexOf(parameter)].constraint = constraint;
  run_.proved.clear();
}

void HostRun::Enroll(Group& group, const Strings& parameters) const {
  RequireUsableSettings(group);
  for (const std::string& name : parameters) {
    if (const Tensor& value = run_.parameters[IndexOf(name)].value; !IsFloat(value.dtype()))
      Refuse(Invalid(name, " is ", TypeText(value), ", and only floats can be trained. Leave it out of the group."));
    group.parameters.push_back(IndexOf(name));
  }
}

void HostRun::AddGroup(const Json& optimizer, const Strings& parameters) {
  Recipe recipe = RecipeOfOption(WithSettingsInPlace(optimizer));
  Enroll(recipe.group, parameters);
  auto shared = std::ranges::find(run_.optimizers, kFirstOptimizer, &Optimizer::name);
  if (shared == run_.optimizers.end()) shared = run_.optimizers.insert(shared, {kFirstOptimizer, 0, recipe.steps});
  if (shared->steps != recipe.steps) {
    Refuse(
        Invalid("clipping and the like apply to all groups of an optimizer at once. Give each group the same, or "
                "add another optimizer with onnx_resume_builder_add_optimizer."));
  }
  recipe.group.name = GroupName(*shared, shared->groups.size());
  shared->groups.push_back(recipe.group);
  if (recipe.loss_scale) run_.loss_scale = recipe.loss_scale;
  run_.proved.clear();
}

void HostRun::AddOptimizer(Optimizer optimizer, const std::vector<Strings>& members) {
  const size_t position = run_.optimizers.size();
  if (optimizer.name.empty())
    optimizer.name = position == 0 ? kFirstOptimizer : absl::StrCat(kFirstOptimizer, "_", position);
  if (optimizer.groups.empty()) Refuse(Invalid(optimizer.name, " has no group. Give it one."));
  std::set<std::string> taken;
  for (const Optimizer& other : run_.optimizers) {
    taken.insert(other.name);
    for (const Group& group : other.groups) taken.insert(group.name);
  }
  if (taken.contains(optimizer.name)) Refuse(Invalid("the name '", optimizer.name, "' is taken. Choose another."));
  for (size_t i = 0; Group& group : optimizer.groups) {
    if (group.name.empty()) group.name = GroupName(optimizer, i);
    if (!taken.insert(group.name).second) Refuse(Invalid("the name '", group.name, "' is taken. Choose another."));
    At(group.name, [&] { Enroll(group, members[i++]); });
  }
  run_.optimizers.push_back(std::move(optimizer));
  run_.proved.clear();
}

void HostRun::AddSlot(const std::string& parameter, const std::string& slot, const Tensor& value) {
  run_.parameters[IndexOf(parameter)].slots[slot] = value;
}

std::string HostRun::AddState(const std::string& optimizer, const std::string& key, const Tensor& value) {
  const auto owner =
      optimizer.empty() ? run_.optimizers.begin() : std::ranges::find(run_.optimizers, optimizer, &Optimizer::name);
  if (owner == run_.optimizers.end()) Refuse(Invalid("there is no optimizer '", optimizer, "'. Add it first."));
  if (key != kCountKey) {
    owner->state[key] = value;
    return StateName(owner->name, key);
  }
  if (value.dtype() != DType::kInt64 || !value.shape().empty())
    Refuse(Invalid("the count is ", TypeText(value), ", and must be an int64 scalar."));
  counts_[owner->name] = value;
  return CountName(*owner);
}

void HostRun::SetStep(int64_t step) {
  if (step < 0) Refuse(Invalid("the step cannot be negative"));
  run_.step = step;
}

void HostRun::SetLossScale(const LossScale& loss_scale) {
  const bool is_dynamic = loss_scale.growth_steps > 0;
  if (!(loss_scale.scale > 0) || loss_scale.growth_steps < 0 || loss_scale.good_steps < 0 ||
      (is_dynamic &&
       !(loss_scale.growth_factor > 1 && loss_scale.backoff_factor > 0 && loss_scale.backoff_factor < 1))) {
    Refuse(
        Invalid("a loss scale is above 0 and its counts are 0 or more. A dynamic one has a growth_factor above 1, "
                "and a backoff_factor between 0 and 1."));
  }
  run_.loss_scale = loss_scale;
}

void HostRun::SetGraph(std::variant<std::filesystem::path, Model> graph, Json loss) {
  options_ = {.loss = WithSettingsInPlace(std::move(loss), /*is_call=*/false)};
  if (auto* model = std::get_if<Model>(&graph)) options_.graph_in_memory = std::move(*model);
  if (const auto* path = std::get_if<std::filesystem::path>(&graph)) options_.graph = *path;
}

Run HostRun::Present() const {
  if (run_.optimizers.empty()) Refuse(Invalid("the run has no group. Add one."));
  Run run = run_;
  for (Optimizer& optimizer : run.optimizers) {
    optimizer.count = ListsCountOf(optimizer) ? counts_.at(optimizer.name).ToInts()[0] : run.step;
    const bool is_new = optimizer.count == 0;
    CompleteState(optimizer.name, "state", SharedStateOf(optimizer), is_new, Tensor::Scalar(DType::kFloat32, 0),
                  optimizer.state);
    for (const Group& group : optimizer.groups) {
      for (const size_t index : group.parameters) {
        Parameter& weight = run.parameters[index];
        CompleteState(weight.name, "slot", SlotsOf(optimizer, group, weight.value.shape()), is_new, weight.value,
                      weight.slots);
      }
    }
  }
  const std::vector<size_t> trained = TrainedParameters(run);
  for (size_t i = 0; const Parameter& weight : run.parameters) {
    if (!std::ranges::binary_search(trained, i++) && (!weight.slots.empty() || weight.constraint))
      Refuse(Invalid(weight.name, " has optimizer state or a constraint, but is in no group. Add it to one."));
  }
  ValidateRun(run);
  return run;
}

Model HostRun::Finish() const {
  Exported exported = ExportRun(Present(), options_);
  return TrainableModel(exported.run, std::move(exported.network));
}

}  // namespace onnx_resume
