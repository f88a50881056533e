#include "optimizers/validate.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/limits.h"
#include "base/refusal.h"
#include "base/registry.h"
#include "optimizers/custom_rule.h"
#include "optimizers/schedules.h"
#include "optimizers/update.h"

namespace onnx_resume {
namespace {

template <typename Entry>
void CheckKnown(const std::vector<Entry>& table, std::string_view what, const std::string& kind) {
  if (FindEntry(table, kind)) return;
  Refuse(Unsupported("the ", what, " '", kind, "' is unknown. A newer onnx-resume may have written it; upgrade."));
}

void CheckRange(const std::string& what, int64_t value, int64_t least, int64_t most = limits::kCount) {
  if (value >= least && value <= most) return;
  Refuse(Invalid(what, " is ", value, ", and must be from ", least, " to ", most));
}

template <typename Entry>
void ValidateSpec(const std::vector<Entry>& table, std::string_view what, const Spec& spec) {
  CheckKnown(table, what, spec.kind);
  ValidateSettings(spec);
}

void ValidateScheduled(const Scheduled& number) {
  for (const Spec& schedule : number.schedules) ValidateSpec(Schedules(), "schedule", schedule);
}

void ValidateClock(const Run& run, const Optimizer& optimizer, const Group& group) {
  const std::string clock = "the clock of " + group.name;
  CheckRange("the period of " + clock, group.clock.period, 1);
  CheckRange("the offset of " + clock, group.clock.offset, -limits::kCount);
  return CheckRange("the stride of " + clock, group.clock.stride, 0,
                    limits::kCount / std::max({run.step, optimizer.count, int64_t{1}}));
}

void ValidateConstraint(const Parameter& parameter, const Spec& constraint) {
  ValidateSpec(Constraints(), "constraint", constraint);
  if (!constraint.Has("axes")) return;
  const auto rank = static_cast<double>(parameter.value.shape().size());
  for (const double axis : constraint.Numbers("axes")) {
    if (axis == std::floor(axis) && axis >= -rank && axis < rank) continue;
    Refuse(Invalid("the constraint of ", parameter.name, " names the axis ", axis, ", and the weight has the shape ",
                   ShapeText(parameter.value.shape())));
  }
}

void RequireState(std::string_view owner, std::string_view noun, const SlotSpec& wanted, const StateTensors& state) {
  const auto found = state.find(wanted.name);
  if (found != state.end() && wanted.Fits(found->second)) return;
  Refuse(Invalid(owner, " has no ", noun, " '", wanted.name, "' of the shape ", ShapeText(wanted.shape),
                 wanted.dtype == DType::kUnknown ? "" : absl::StrCat(" and the type ", NameOf(wanted.dtype)),
                 found == state.end() ? "" : ": it is " + TypeText(found->second)));
}

void ValidateParameter(const Optimizer& optimizer, const Group& group, const Parameter& parameter) {
  const Shape& shape = parameter.value.shape();

  CheckRange("the count of updates that " + parameter.name + " missed", parameter.missed_updates, -limits::kCount);
  if (parameter.constraint) ValidateConstraint(parameter, *parameter.constraint);
  if (FindEntry(Rules(), group.rule.kind)->only_matrices && shape.size() != 2)
    Refuse(
        Invalid(group.rule.kind, " updates only matrices, and ", parameter.name, " has the shape ", ShapeText(shape)));
  for (const SlotSpec& slot : SlotsOf(optimizer, group, shape))
    RequireState("the weight " + parameter.name, "slot", slot, parameter.slots);
}

void ValidateGroup(const Run& run, const Optimizer& optimizer, const Group& group) {
  ValidateSpec(Rules(), "rule", group.rule);
  ValidateClock(run, optimizer, group);
  ValidateScheduled(group.rate);
  for (const auto& [key, scheduled] : group.scheduled_settings) {
    if (const auto held = group.rule.settings.find(key);
        held == group.rule.settings.end() || !std::holds_alternative<double>(held->second))
      Refuse(Invalid("'", key, "' has a schedule, but is not a hyperparameter of this ", group.rule.kind, "."));
    ValidateScheduled(scheduled);
  }
  if (group.decay) {
    CheckKnown(WeightDecays(), "weight decay", group.decay->kind);
    ValidateScheduled(group.decay->amount);
  }
  for (const size_t index : group.parameters) ValidateParameter(optimizer, group, run.parameters[index]);
}

}  // namespace

void RequireUsableSettings(const Group& group) {
  const auto require = [](std::string_view what, double value, bool is_share = false) {
    if (value >= 0 && !(is_share && value >= 1)) return;
    Refuse(Invalid(what, " is ", value, ", and must be 0 or more", is_share ? " and below 1." : "."));
  };
  require("the learning rate", group.rate.base);
  if (group.decay) require("the weight decay", group.decay->amount.base);
  for (const char* key : {"epsilon", "momentum", "rho", "initial_accumulator"})
    require(key, group.rule.NumberOr(key, 0));
  // Adam and its kin divide by 1 - beta^t.
  for (const char* key : {"beta1", "beta2"}) require(key, group.rule.NumberOr(key, 0), group.rule.Has("epsilon"));
}

void ValidateLayout(const Parameter& parameter) {
  const std::string& layout = parameter.layout;
  if (layout.empty() || layout == kTableLayout) return;
  if (layout.size() != parameter.value.shape().size() || layout.find_first_not_of("ois") != std::string::npos) {
    Refuse(Invalid("the layout '", layout, "' does not fit ", parameter.name, " ", ShapeText(parameter.value.shape()),
                   ". Give a letter for each axis (o for outputs, i for inputs, s for a spatial axis), or \"",
                   kTableLayout, "\" for an embedding."));
  }
}

void ValidateRun(const Run& run) {
  std::ranges::for_each(run.parameters, ValidateLayout);
  CheckRange("the step", run.step, 0);
  std::set<size_t> grouped;
  for (const Optimizer& optimizer : run.optimizers) {
    CheckRange("the count of " + optimizer.name, optimizer.count, 0);
    for (const Spec& step : optimizer.steps) ValidateSpec(Steps(), "step", step);
    for (const Group& group : optimizer.groups) {
      ValidateGroup(run, optimizer, group);
      for (const size_t index : group.parameters) {
        if (!grouped.insert(index).second)
          Refuse(Invalid("the weight ", run.parameters[index].name, " is in two groups"));
      }
    }
    for (const SlotSpec& state : SharedStateOf(optimizer))
      RequireState(optimizer.name, "state", state, optimizer.state);
  }
}

}  // namespace onnx_resume
