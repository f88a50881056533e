// PyTorch's optimizer classes: how to tell each by its state, and what its options mean.
#pragma once

#include <set>

#include "converters/config/config.h"
#include "optimizers/run.h"

namespace onnx_resume::torch {

struct OptimizerClass {
  std::string_view name;
  std::string_view module;
  // A group's options, as JSON, apart from those that only choose an implementation.
  const char* defaults;
  // Options that only this class has among those after it in the table.
  std::vector<std::string_view> signs;
  std::map<std::string, std::string> slots;  // Ours to torch's.
  Spec (*read_rule)(Config&);
  // Of the option `weight_decay`. Empty if the rule reads that itself.
  std::string_view decay = "coupled";

  bool counts_steps() const { return name != "SGD" && name != "Muon"; }
  std::string FullName() const;
};
const std::vector<OptimizerClass>& OptimizerClasses();

// With or without its module, in any case. Null if there is none.
const OptimizerClass* FindOptimizerClass(std::string_view name);

// A state dict does not name its class. `slots` are the names in its state.
const OptimizerClass& RecognizeOptimizer(const Json& groups, const std::set<std::string>& slots);

// Every option that the class's load_state_dict needs, with `options` in place of the defaults.
Json CompleteOptions(const OptimizerClass& type, const Json& options);

// The rule, rate and weight decay. What the class does not know stays unread in `options`.
Group ReadGroup(const OptimizerClass& type, Config& options);

// From the state dict of a GradScaler.
LossScale LossScaleOf(const Json& state);

}  // namespace onnx_resume::torch
