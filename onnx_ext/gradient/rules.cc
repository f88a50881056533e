#include "onnx_ext/gradient/rules.h"

#include <algorithm>

#include "base/refusal.h"
#include "base/registry.h"

namespace onnx_resume {

Ints Backward::ConstantInts(size_t index, std::string_view what) const {
  const Tensor* constant = builder().ConstantOf(In(index));
  if (!constant) Refuse(Unsupported("its ", what, " are computed at run time. Make them constants."));
  return constant->ToInts();
}

const std::vector<GradientRule>& GradientRules() {
  static const std::vector<GradientRule> all = [] {
    std::vector<GradientRule> rules;
    for (const auto table : {ElementwiseGradients, ReductionGradients, LayoutGradients, IndexingGradients,
                             ResamplingGradients, ProductGradients, WindowGradients, ScanGradients}) {
      std::ranges::copy(table(), std::back_inserter(rules));
    }
    std::ranges::sort(rules, {}, &GradientRule::name);
    return rules;
  }();
  return all;
}

std::map<std::pair<std::string, std::string>, GradientRule>& RegisteredGradients() {
  static auto* rules = new std::map<std::pair<std::string, std::string>, GradientRule>;
  return *rules;
}

const GradientRule* FindGradientRule(const Node& node) {
  if (const auto found = RegisteredGradients().find({node.domain, node.op}); found != RegisteredGradients().end())
    return &found->second;
  return node.domain.empty() || IsGradientMarker(node) ? FindEntry(GradientRules(), node.op) : nullptr;
}

Value Unexpanded(Value x) {
  const BuiltNode* expand = MadeBy(x, "Expand");
  return expand ? expand->in[0] : x;
}

Value Unbroadcast(Value gradient, Value x, const Shape& result) {
  const Shape shape = x.shape();
  const int64_t lead = std::ssize(result) - std::ssize(shape);
  Ints axes;
  bool decided_at_run_time = false;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == result[lead + axis]) continue;
    if (shape[axis] == 1) axes.push_back(axis);
    decided_at_run_time |= shape[axis] < 0;
  }
  if (!decided_at_run_time && !axes.empty()) {
    Ints all = AxisRange(0, lead);
    for (const int64_t axis : axes) all.push_back(lead + axis);
    return Squeeze(Sum(gradient, all, /*keep_axes=*/true), AxisRange(0, lead));
  }
  gradient = Sum(gradient, AxisRange(0, lead));
  if (!decided_at_run_time) return gradient;
  const Value ones = Squeeze(Emit("NonZero", {Equal(Emit("Shape", {x}), 1)}), {0});
  return ReshapeTo(Emit("ReduceSum", {gradient, ones}, {{"noop_with_empty_axes", 1}}), DimsOf(x));
}

}  // namespace onnx_resume
