#include "onnx_ext/gradient/differentiate.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <ranges>

#include "base/refusal.h"
#include "onnx_ext/gradient/gradient_sum.h"
#include "onnx_ext/gradient/rules.h"

namespace onnx_resume {
namespace {

using Ids = absl::flat_hash_set<int>;

bool CanCarryGradient(Value value) { return IsFloat(value.dtype()) || value.dtype() == DType::kUnknown; }

// The nodes on a path of float values from `active` to an output. Adds their results to `active`.
std::vector<int> NodesOnPath(const GraphBuilder& builder, const Values& outputs, const Values& cuts, Ids& active) {
  const auto is_active = [&](Value value) { return value && active.contains(value.id()); };
  Ids cut;
  for (const Value value : cuts) cut.insert(value.id());
  const std::vector<int> ancestors = builder.Ancestors(outputs, cuts);
  for (const int index : ancestors) {
    const BuiltNode& node = builder.node(index);
    if (node.Is(kOwnDomain, "StopGradient") || std::ranges::none_of(node.in, is_active)) continue;
    for (const Value result : node.out) {
      if (CanCarryGradient(result) && !cut.contains(result.id())) active.insert(result.id());
    }
  }
  Ids needed;
  for (const Value output : outputs) needed.insert(output.id());
  std::vector<int> path;
  for (const int index : std::views::reverse(ancestors)) {
    const BuiltNode& node = builder.node(index);
    const auto flows = [&](Value result) {
      return is_active(result) && needed.contains(result.id()) && !cut.contains(result.id());
    };
    if (std::ranges::none_of(node.out, flows)) continue;
    path.push_back(index);
    for (const Value input : node.in) needed.insert(input.id());
  }
  return path;
}

void RefuseMissingRules(const GraphBuilder& builder, const std::vector<int>& path) {
  Strings missing;
  for (const int index : std::views::reverse(path)) {
    if (!FindGradientRule(builder.node(index))) missing.push_back(builder.node(index).Label());
  }
  if (missing.empty()) return;
  Refuse(Unsupported("there is no gradient rule for ", absl::StrJoin(missing, ", "),
                     ". Express these nodes in the operators of docs/support.md, or freeze the weights before them."));
}

}  // namespace

Values GradientReach(Value output, const Values& cuts) {
  const GraphBuilder& builder = BuilderOf(output);
  Values reached = {output};
  Ids seen = {output.id()};
  for (const int index : builder.Ancestors({output}, cuts) | std::views::reverse) {
    const BuiltNode& node = builder.node(index);
    if (node.Is(kOwnDomain, "StopGradient") ||
        std::ranges::none_of(node.out, [&](Value result) { return seen.contains(result.id()); }))
      continue;
    for (const Value input : node.in) {
      if (input && CanCarryGradient(input) && seen.insert(input.id()).second) reached.push_back(input);
    }
  }
  std::ranges::sort(reached, {}, &Value::id);
  return reached;
}

Values Differentiate(const Values& outputs, const Values& seeds, const Values& inputs, const Values& held) {
  if (outputs.empty()) return Values(inputs.size());
  GraphBuilder& builder = BuilderOf(outputs[0]);
  Values cuts = inputs;
  cuts.insert(cuts.end(), held.begin(), held.end());
  Ids active;
  for (const Value input : inputs) active.insert(input.id());
  const std::vector<int> path = NodesOnPath(builder, outputs, cuts, active);
  RefuseMissingRules(builder, path);

  absl::flat_hash_map<int, GradientSum> sums;
  const auto sum_of = [&](Value value) -> GradientSum& { return sums.try_emplace(value.id(), value).first->second; };
  for (size_t i = 0; i < outputs.size(); ++i) sum_of(outputs[i]).Add(seeds[i]);

  for (const int index : path) {
    const BuiltNode& node = builder.node(index);
    Values gradients;
    for (const Value result : node.out) gradients.push_back(sum_of(result).Total());
    if (std::ranges::none_of(gradients, [](Value gradient) { return static_cast<bool>(gradient); })) continue;
    std::vector<bool> asked;
    for (const Value input : node.in) asked.push_back(input && active.contains(input.id()));
    At("the gradient of " + node.Label(), [&] {
      for (size_t i = 0; i < node.in.size(); ++i) {
        if (!asked[i]) continue;
        const Value gradient =
            FindGradientRule(node)->input_gradient({node, i, gradients, asked, node.in[i], node.out[0], gradients[0]});
        if (gradient) sum_of(node.in[i]).Add(gradient);
      }
    });
  }
  Values gradients;
  for (const Value input : inputs) gradients.push_back(sum_of(input).Total());
  return gradients;
}

}  // namespace onnx_resume
