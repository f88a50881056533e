// The order of optimizer.variables, which differs from generation to generation and mostly has no names.
#pragma once

#include <optional>

#include "converters/keras/formats/checkpoint.h"
#include "converters/keras/optimizer/groups.h"

namespace onnx_resume::keras {

struct VariableRole {
  enum class Kind : uint8_t { kSlot, kCount, kRate, kMomentumProduct, kStep, kLossScale, kGoodSteps, kUnused };

  Kind kind;
  size_t optimizer = 0;
  size_t parameter = 0;
  std::string slot = {};
  Shape shape = {};

  bool operator==(const VariableRole&) const = default;
};
using VariableLayout = std::vector<VariableRole>;

// The layout of Keras 3.10 and later.
VariableLayout NewestLayout(const OptimizerSetup& setup, const Dialect& dialect,
                            const std::vector<TrainedWeight>& weights, const Run& run);

// Every way in which the variables' shapes fit the optimizer and its weights. More than one is an ambiguity.
std::vector<VariableLayout> FittingLayouts(const OptimizerSetup& setup, const Dialect& dialect,
                                           const std::vector<TrainedWeight>& weights, const Run& run,
                                           const std::vector<StoredVariable>& variables);

}  // namespace onnx_resume::keras
