// Operators that ONNX does not define as functions, spelled out in operators that have a gradient rule.
// A node is expanded only if a gradient must pass through it, a host lacks it, or corrections.h says so.
#pragma once

#include <string_view>
#include <vector>

#include "base/refusal.h"
#include "onnx_ext/graph/ops.h"

namespace onnx_resume {

struct Expansion {
  std::string_view name;
  Values (*expand)(const Node& node, const Values& inputs);
};

const std::vector<Expansion>& Expansions();

// Every operator that a gradient passes through: by a rule, by an expansion, or by ONNX's own function. Sorted.
std::vector<std::string_view> DifferentiableOperators();

Values ExpandAttention(const Node& node, const Values& inputs);
Values ExpandRecurrent(const Node& node, const Values& inputs);
Values ExpandGridSample(const Node& node, const Values& inputs);

}  // namespace onnx_resume
