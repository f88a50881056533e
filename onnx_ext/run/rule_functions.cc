#include "onnx_ext/run/rule_functions.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

#include <algorithm>

#include "onnx_ext/graph/builder.h"
#include "onnx_ext/run/extensions.h"

namespace onnx_resume {
namespace {

// Every value of a call, by the name that it has inside a function.
std::vector<std::pair<std::string, Value*>> Arguments(RuleCall& call) {
  std::vector<std::pair<std::string, Value*>> arguments = {{"learning_rate", &call.rate}, {"count", &call.count}};
  for (auto& [key, value] : call.settings.hyperparameters) arguments.emplace_back(key, &value);
  arguments.insert(arguments.end(), {{"weight", &call.weight}, {"gradient", &call.gradient}});
  if (call.summed_squares) {
    arguments.insert(arguments.end(),
                     {{"summed_squares", &call.summed_squares}, {"summed_magnitudes", &call.summed_magnitudes}});
  }
  for (auto& [slot, value] : call.slots) arguments.emplace_back("slot_" + slot, &value);
  for (auto& [key, value] : call.shared) arguments.emplace_back("shared_" + key, &value);
  return arguments;
}

std::string CamelCase(std::string_view snake) {
  std::string camel;
  for (const std::string_view word : absl::StrSplit(snake, '_')) {
    absl::StrAppend(&camel, absl::AsciiStrToUpper(word.substr(0, 1)), word.substr(1));
  }
  return camel;
}

}  // namespace

size_t RuleFunctions::Define(const RuleCall& call) {
  GraphBuilder body(BuilderOf(call.weight).opset());
  RuleCall inner = call;
  inner.settings.algebra = &body;
  for (const auto& [name, value] : Arguments(inner)) *value = body.Leaf({name, BuilderOf(call.weight).TypeOf(*value)});
  // A registered function may have these names inside.
  body.UniqueName("next_weight");
  for (const auto& [slot, value] : inner.slots) body.UniqueName("next_" + slot);
  ApplyRuleInGraph(inner);
  Values outputs = {body.Distinct(inner.weight, "next_weight")};
  for (const auto& [slot, value] : inner.slots) outputs.push_back(body.Distinct(value, "next_" + slot));

  const Values inputs = body.LeavesOf(outputs);
  const std::vector<int> nodes = body.Ancestors(outputs);
  // ONNX's reference evaluator takes a function named Momentum or Adam for the standard operator.
  Node signature{CamelCase(call.settings->kind) + "Update", kOwnDomain};
  std::string key = signature.op + body.Fingerprint(inputs, nodes, outputs);
  for (const Value input : inputs) key += signature.inputs.emplace_back(body.NameOf(input));
  for (const Value output : outputs) signature.outputs.push_back(body.NameOf(output));

  const auto [entry, added] = by_body_.try_emplace(key, functions_.size());
  if (added) {
    const auto variants = std::ranges::count_if(
        functions_, [&](const Function& other) { return other.signature.op.starts_with(signature.op); });
    if (variants > 0) absl::StrAppend(&signature.op, variants + 1);
    functions_.push_back({signature, body.Export(nodes), {{"", body.opset()}}});
  }
  return entry->second;
}

void RuleFunctions::Apply(RuleCall& call) {
  GraphBuilder& builder = BuilderOf(call.weight);
  std::vector<Shape> shapes = {call.weight.shape()};
  for (const auto& [slot, value] : call.slots) shapes.push_back(value.shape());
  const std::tuple use(call.settings.spec, shapes, static_cast<bool>(call.summed_squares));
  if (!by_use_.contains(use)) by_use_[use] = Define(call);
  const Node& signature = functions_[by_use_[use]].signature;

  Values inputs;
  for (const auto& [name, value] : Arguments(call)) {
    if (std::ranges::count(signature.inputs, name) > 0) inputs.push_back(*value);
  }
  std::vector<TensorType> types = {builder.TypeOf(call.weight)};
  for (const auto& [slot, value] : call.slots) types.push_back(builder.TypeOf(value));
  const Values outputs = builder.Add({signature.op, kOwnDomain}, inputs, types);
  call.weight = outputs[0];
  for (size_t i = 1; auto& [slot, value] : call.slots) value = outputs[i++];
}

}  // namespace onnx_resume
