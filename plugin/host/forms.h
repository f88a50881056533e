// One update can be written in several forms, and a host has only some of them.
#pragma once

#include <array>
#include <set>

#include "onnx_ext/model.h"
#include "optimizers/run.h"

namespace onnx_resume {

// A rule that takes the same steps as another, once one slot is `factor` times that one's plus `addend`.
struct RuleForm {
  Spec rule;
  std::string slot = {};
  double factor = 1;
  double addend = 0;

  void MoveSlots(Parameter& parameter) const;
};

// Both have the group's own form first.
std::vector<RuleForm> FormsOfRule(const Group& group);
std::vector<std::optional<WeightDecay>> FormsOfDecay(const Group& group);

// A phrase for each setting that would make the host train differently. Rounding does not count.
Strings HowHostDiffers(Spec in_run, Spec in_host);

// Refuses with those phrases, unless there are none.
void RequireNoDifference(const Strings& differences, std::string_view remedy);
// What no host can be told to do.
void RequirePlainRun(const Run& run);

// A kind of rule, schedule, step, weight decay or constraint that a host has. Of the settings that it leaves out, a
// required one may have any value, and any other is at its default.
struct Capability {
  Spec fixed;
  std::set<std::string> free = {};
};
// In place of a kind. The host asks for the learning rate before each update; it also asks for a scheduled weight decay
// or hyperparameter; it can maximize.
inline constexpr std::array<std::string_view, 3> kOtherCapabilities = {"any_schedule", "scheduled_settings",
                                                                       "maximize"};

// The same run in forms that the host has.
Model InFormsOfHost(const Model& file, const std::vector<Capability>& capabilities);

}  // namespace onnx_resume
