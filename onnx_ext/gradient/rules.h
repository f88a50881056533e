// Gradient rules: for one node, the gradient of an input from the gradients of the outputs.
#pragma once

#include <string_view>
#include <vector>

#include "onnx_ext/graph/ops.h"

namespace onnx_resume {

struct Backward {
  const BuiltNode& node;
  size_t input;                    // The input whose gradient is asked for.
  const Values& gradients;         // Of the outputs. An absent one is zero.
  const std::vector<bool>& asked;  // Every input whose gradient will be asked for.
  Value x;                         // That input.
  Value y;                         // The first output.
  Value g;                         // Its gradient.

  // Absent if the node does not have it.
  Value In(size_t index) const { return index < node.inputs.size() ? node.in[index] : Value(); }
  GraphBuilder& builder() const { return BuilderOf(x); }
  // The value of an input that must be constant, such as a list of axes.
  Ints ConstantInts(size_t index, std::string_view what) const;
};

struct GradientRule {
  std::string_view name;
  // An absent result is zero. Work that several inputs share is merged by the builder.
  std::function<Value(const Backward&)> input_gradient;
};

// Every rule, from the tables below.
const std::vector<GradientRule>& GradientRules();
// Those that a host has brought, by domain and operator. They come first.
std::map<std::pair<std::string, std::string>, GradientRule>& RegisteredGradients();
const GradientRule* FindGradientRule(const Node& node);

std::vector<GradientRule> ElementwiseGradients();
std::vector<GradientRule> ReductionGradients();
std::vector<GradientRule> LayoutGradients();
std::vector<GradientRule> IndexingGradients();
std::vector<GradientRule> ResamplingGradients();
std::vector<GradientRule> ProductGradients();
std::vector<GradientRule> WindowGradients();
std::vector<GradientRule> ScanGradients();

// What an Expand made it from, or else itself. Beside an operand of the full shape, broadcasting does the same.
Value Unexpanded(Value x);

// Sums `gradient` over the axes along which `x` was broadcast. `result` is the shape that it was broadcast to.
Value Unbroadcast(Value gradient, Value x, const Shape& result);

}  // namespace onnx_resume
