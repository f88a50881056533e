// Rules and gradients that a host brings, each as a function in ONNX's text syntax.
#pragma once

#include "onnx_ext/gradient/rules.h"
#include "optimizers/rules.h"

namespace onnx_resume {

// As OnnxResumeRule in onnx_resume.h, which explains it.
struct RuleDefinition {
  std::string name;
  std::string update;
  Strings slots;
  Strings state = {};
  std::string measure = {};
  std::string advance = {};
};
void RegisterRule(const RuleDefinition& definition);

// A rule of the kind "custom", with a 0 for each of its hyperparameters. Null if the name is not registered.
const Spec* FindRegisteredRule(std::string_view name);

// ApplyRule, and also custom rules, whose values must be those of a GraphBuilder.
void ApplyRuleInGraph(RuleCall& call);
// For RuleRunner::advance, likewise.
std::map<std::string, Value> AdvanceInGraph(std::vector<RuleCall>& calls);

void RegisterGradient(const std::string& domain, const std::string& op, const std::string& function);

}  // namespace onnx_resume
