// Which weight is updated by which rule.
#pragma once

#include "converters/keras/model/network.h"
#include "converters/keras/optimizer/setup.h"

namespace onnx_resume::keras {

// A weight that the optimizer was given. A list of them is in the optimizer's order.
struct TrainedWeight {
  size_t parameter;
  std::string stored_name;  // Such as "dense/kernel:0", if the file has it.
  std::string path;         // Keras 3's variable.path.
  size_t object = 0;
  Use use = Use::kDense;
  // Set by AssignGroups.
  size_t optimizer = 0;
  Group group = {};
};

// Drops the weights that an Addons MultiOptimizer gives to nobody. `no_decay` are globs.
void AssignGroups(const OptimizerSetup& setup, const std::vector<std::string>& no_decay, const Run& run,
                  std::vector<TrainedWeight>& weights);

// Adds the optimizers to the run, without state. Weights with equal settings share a group.
void AddOptimizers(const OptimizerSetup& setup, const Dialect& dialect, const std::vector<TrainedWeight>& weights,
                   Run& run);

}  // namespace onnx_resume::keras
