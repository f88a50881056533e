#include "optimizers/validate.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/limits.h"
#include "base/registry.h"
#include "base/status.h"
#include "optimizers/schedules.h"
#include "optimizers/update.h"

namespace onnx_resume {
namespace {

template <typename Entry>
absl::Status CheckKnown(const std::vector<Entry>& table, std::string_view what, const std::string& kind) {
  if (FindEntry(table, kind)) return absl::OkStatus();
  return Unsupported("the ", what, " '", kind, "' is unknown. A newer onnx-resume may have written it; upgrade.");
}

absl::Status CheckRange(const std::string& what, int64_t value, int64_t least, int64_t most = limits::kCount) {
  if (value >= least && value <= most) return absl::OkStatus();
  return Invalid(what, " is ", value, ", and must be from ", least, " to ", most);
}

absl::Status CheckSetting(const Spec& spec, std::string_view key, int64_t least, int64_t most = limits::kCount) {
  return CheckRange(absl::StrCat("'", key, "' of ", spec.kind), spec.Integer(key), least, most);
}

absl::Status ValidateStep(const Spec& step) {
  RETURN_IF_ERROR(CheckKnown(Steps(), "step", step.kind));
  if (step.kind == "accumulate") return CheckSetting(step, "batches", 1);
  return step.kind == "lookahead" ? CheckSetting(step, "period", 1) : absl::OkStatus();
}

absl::Status ValidateScheduled(const Scheduled& number) {
  for (const Spec& schedule : number.schedules) {
    RETURN_IF_ERROR(CheckKnown(Schedules(), "schedule", schedule.kind));
    if (schedule.kind == "table" && schedule.Numbers("values").empty()) return Invalid("a table of rates is empty");
  }
  return absl::OkStatus();
}

absl::Status ValidateClock(const Run& run, const Optimizer& optimizer, const Group& group) {
  const std::string clock = "the clock of " + group.name;
  RETURN_IF_ERROR(CheckRange("the period of " + clock, group.clock.period, 1));
  RETURN_IF_ERROR(CheckRange("the offset of " + clock, group.clock.offset, -limits::kCount));
  return CheckRange("the stride of " + clock, group.clock.stride, 0,
                    limits::kCount / std::max({run.step, optimizer.count, int64_t{1}}));
}

absl::Status ValidateConstraint(const Parameter& parameter, const Spec& constraint) {
  RETURN_IF_ERROR(CheckKnown(Constraints(), "constraint", constraint.kind));
  const auto rank = static_cast<double>(parameter.value.shape().size());
  for (const double axis : constraint.Numbers("axes")) {
    if (axis == std::floor(axis) && axis >= -rank && axis < rank) continue;
    return Invalid("the constraint of ", parameter.name, " names the axis ", axis, ", and the weight has the shape ",
                   ShapeText(parameter.value.shape()));
  }
  return absl::OkStatus();
}

absl::Status ValidateParameter(const Optimizer& optimizer, const Group& group, const Parameter& parameter) {
  const Shape& shape = parameter.value.shape();
  RETURN_IF_ERROR(
      CheckRange("the count of updates that " + parameter.name + " missed", parameter.missed_updates, -limits::kCount));
  if (parameter.constraint) RETURN_IF_ERROR(ValidateConstraint(parameter, *parameter.constraint));
  if (group.rule.kind == "muon" && shape.size() != 2)
    return Invalid("muon updates only matrices, and ", parameter.name, " has the shape ", ShapeText(shape));
  for (const SlotSpec& slot : SlotsOf(optimizer, group, shape)) {
    const auto found = parameter.slots.find(slot.name);
    if (found == parameter.slots.end() || found->second.shape() != slot.shape) {
      return Invalid("the weight ", parameter.name, " has no slot '", slot.name, "' of the shape ",
                     ShapeText(slot.shape));
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateGroup(const Run& run, const Optimizer& optimizer, const Group& group) {
  RETURN_IF_ERROR(CheckKnown(Rules(), "rule", group.rule.kind));
  if (group.rule.kind == "muon") RETURN_IF_ERROR(CheckSetting(group.rule, "iterations", 0, limits::kMuonIterations));
  RETURN_IF_ERROR(ValidateClock(run, optimizer, group));
  RETURN_IF_ERROR(ValidateScheduled(group.rate));
  for (const auto& [key, scheduled] : group.scheduled_settings) RETURN_IF_ERROR(ValidateScheduled(scheduled));
  if (group.decay) {
    RETURN_IF_ERROR(CheckKnown(WeightDecays(), "weight decay", group.decay->kind));
    RETURN_IF_ERROR(ValidateScheduled(group.decay->amount));
  }
  for (const size_t index : group.parameters)
    RETURN_IF_ERROR(ValidateParameter(optimizer, group, run.parameters[index]));
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidateRun(const Run& run) {
  RETURN_IF_ERROR(CheckRange("the step", run.step, 0));
  std::set<size_t> grouped;
  for (const Optimizer& optimizer : run.optimizers) {
    RETURN_IF_ERROR(CheckRange("the count of " + optimizer.name, optimizer.count, 0));
    for (const Spec& step : optimizer.steps) RETURN_IF_ERROR(ValidateStep(step));
    for (const Group& group : optimizer.groups) {
      RETURN_IF_ERROR(ValidateGroup(run, optimizer, group));
      for (const size_t index : group.parameters) {
        if (!grouped.insert(index).second)
          return Invalid("the weight ", run.parameters[index].name, " is in two groups");
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace onnx_resume
