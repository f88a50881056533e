#pragma once

#include <map>
#include <string>
#include <vector>

#include "onnx_ext/model.h"
#include "optimizers/rules.h"

namespace onnx_resume {

// Writes rules as calls of model-local functions, and collects one function for each distinct body.
class RuleFunctions {
 public:
  void Apply(RuleCall& call);
  const std::vector<Function>& functions() const { return functions_; }

 private:
  size_t Define(const RuleCall& call);

  std::vector<Function> functions_;
  std::map<std::string, size_t> by_body_;
  std::map<std::tuple<const Spec*, std::vector<Shape>, bool>, size_t> by_use_;
};

}  // namespace onnx_resume
