// One whole update of a Run: loss scale, steps, schedules, weight decay, rules and constraints, composed.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "optimizers/rules.h"
#include "optimizers/steps.h"

namespace onnx_resume {

// Every slot that the optimizer keeps for a weight of the group: the rule's, then the steps'.
std::vector<SlotSpec> SlotsOf(const Optimizer& optimizer, const Group& group, const Shape& weight);

// Gives the optimizer's parameters the slots, and the optimizer the count, of a run that has not begun.
void StartFresh(Optimizer& optimizer, std::vector<Parameter>& parameters);

struct Update {
  std::map<std::string, Value> next;  // By the name of the state that each replaces.
  std::vector<Value> rates;           // Of each group, in order.
  Value rates_are_known;              // A bool, if a schedule is known only so far.
};

// The check that holds while they are, and its message.
inline constexpr const char* kScheduleCheck = "schedule";
inline constexpr const char* kScheduleHasEnded =
    "the recorded learning rate schedule has ended. Export the live loop with a larger schedule_steps; or resume in "
    "PyTorch or Keras, with your own schedule.";

// Lets an algebra stand something else in for a rule's formulas. Only a graph can run a custom rule.
struct RuleRunner {
  std::function<void(RuleCall&)> apply = ApplyRule;
  // From all the calls of one rule in an optimizer, the next values of the state that they share. A traced rule also
  // carries those calls out.
  std::function<std::map<std::string, Value>(std::vector<RuleCall>&)> advance = {};
};

// `state` has the parameters and OptimizerState(run) by name. `gradients` has those of the scaled loss, by parameter.
// The run must pass ValidateRun.
Update BuildUpdate(const Run& run, const std::map<std::string, Value>& state,
                   const std::map<std::string, Gradient>& gradients, const RuleRunner& rules = {});

}  // namespace onnx_resume
