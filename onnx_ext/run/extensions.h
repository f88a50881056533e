// Rules and gradients that a host brings, each as a function in ONNX's text syntax.
#pragma once

#include "onnx_ext/gradient/rules.h"
#include "optimizers/rules.h"

namespace onnx_resume {

void RegisterRule(const std::string& name, const Strings& slots, const std::string& function);

// A rule of the kind "custom", with a 0 for each of its hyperparameters. Null if the name is not registered.
const Spec* FindRegisteredRule(std::string_view name);

// ApplyRule, and also custom rules, whose values must be those of a GraphBuilder.
void ApplyRuleInGraph(RuleCall& call);

void RegisterGradient(const std::string& domain, const std::string& op, const std::string& function);

}  // namespace onnx_resume
