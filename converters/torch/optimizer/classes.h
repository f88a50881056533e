// PyTorch's optimizer classes: how to tell each by its state, and what its options mean.
#pragma once

#include <set>

#include "converters/config/stock_class.h"
#include "optimizers/run.h"

namespace onnx_resume::torch {

// Its arguments are a group's options, apart from those that only choose an implementation.
struct OptimizerClass : StockClass {
  // Options that only this class has among those after it in the table.
  std::vector<std::string_view> signs;
  // Of the option `weight_decay`. Empty if that is the rule's own setting, or there is none.
  std::string_view decay = "coupled";
  bool converts = true;  // Whether another dialect has the like.
  void (*read_rest)(Config&, Spec&) = nullptr;
  std::string_view module = "torch.optim";

  bool counts_steps() const { return name != "SGD" && name != "Muon"; }
  bool is_schedule_free() const { return module == "schedulefree"; }
  std::string FullName() const;
};
const std::vector<OptimizerClass>& OptimizerClasses();

// With or without its module, in any case. Null if there is none.
const OptimizerClass* FindOptimizerClass(std::string_view name);

// The class that a script's argument means, such as "paged_adamw_32bit", if it keeps these slots. Otherwise null.
const OptimizerClass* ClassCalled(std::string_view name, const std::set<std::string>& slots);

// A state dict does not name its class. `slots` are the names in its state.
const OptimizerClass& RecognizeOptimizer(const Json& groups, const std::set<std::string>& slots);

// Every option that the class's load_state_dict needs, with `options` in place of the defaults.
Json CompleteOptions(const OptimizerClass& type, const Json& options);

// The keys that are no option of the class, but our name for a setting of its rule, such as `beta1`.
std::vector<std::string> OwnSettingsAmong(const OptimizerClass& type, const Json& options);

// The rule, rate and weight decay. What the class does not know stays unread in `options`.
Group ReadGroup(const OptimizerClass& type, Config& options);

// From the state dict of a GradScaler.
LossScale LossScaleOf(const Json& state);

const std::vector<StockClass>& ClippingFunctions();

}  // namespace onnx_resume::torch
