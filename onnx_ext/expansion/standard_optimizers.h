// ONNX's own optimizer operators, Adam, Adagrad and Momentum, to and from our rules.
#pragma once

#include <optional>

#include "onnx_ext/graph/builder.h"
#include "optimizers/rules.h"

namespace onnx_resume {

bool IsStandardOptimizer(const Node& node);

// Applies the rule with a standard operator, if one computes exactly that. Returns whether it did.
bool ApplyStandardOperator(RuleCall& call);

// What a standard optimizer node computes, in our terms.
struct StandardOptimizer {
  Spec rule;
  Strings slots;  // In the order of the node's inputs.
  double coupled_decay = 0;
  double decay_after = 0;
  double rate_decay = 0;
  size_t weight_count = 0;
};

// `widen` turns an attribute into a double.
StandardOptimizer ReadStandardOptimizer(const Node& node, const std::function<double(float)>& widen);

// The node's R, after any decay.
Value RateOfUpdate(const StandardOptimizer& optimizer, const Values& inputs);

// The node's outputs, in default-domain operators.
Values ExpandStandardOptimizer(const StandardOptimizer& optimizer, const Values& inputs);

}  // namespace onnx_resume
