#include "onnx_ext/run/extensions.h"

#include <absl/strings/str_join.h>

#include <algorithm>

#include "base/refusal.h"
#include "base/registry.h"
#include "onnx_ext/expansion/importer.h"
#include "onnx_ext/proto/onnx_tools.h"

namespace onnx_resume {
namespace {

std::map<std::string, Spec, std::less<>>& RegisteredRules() {
  static auto* rules = new std::map<std::string, Spec, std::less<>>;
  return *rules;
}

Function Parse(const std::string& text) {
  return At("the function", [&] { return ParseFunctionText(text); });
}

Values Instantiate(const Function& function, const Values& inputs) {
  GraphBuilder& builder = BuilderOf(inputs.at(0));
  const Graph body{.nodes = function.nodes};
  Importer importer(builder, body, [](float number) { return number; }, /*dropout=*/false);
  for (size_t i = 0; i < inputs.size(); ++i) importer.Define(function.signature.inputs.at(i), inputs[i]);
  importer.Run();
  Values outputs;
  for (const std::string& name : function.signature.outputs) outputs.push_back(importer.Find(name));
  return outputs;
}

Value GradientBy(const Function& function, const Backward& b) {
  Values inputs = b.node.in;
  inputs.insert(inputs.end(), b.node.out.begin(), b.node.out.end());
  for (size_t i = 0; i < b.gradients.size(); ++i)
    inputs.push_back(b.gradients[i] ? b.gradients[i] : FullLike(b.node.out[i], 0));
  if (inputs.size() != function.signature.inputs.size() || b.input >= function.signature.outputs.size()) {
    Refuse(Invalid("the registered function needs ", inputs.size(), " inputs and at least ", b.input + 1, " outputs."));
  }
  return Instantiate(function, inputs)[b.input];
}

}  // namespace

void RegisterRule(const std::string& name, const Strings& slots, const std::string& function) {
  const Node signature = Parse(function).signature;
  if (signature.outputs.size() != 1 + slots.size())
    Refuse(Invalid("the function needs ", 1 + slots.size(), " outputs: the weight, and then each slot."));
  Spec rule{"custom", {{"name", name}, {"slots", absl::StrJoin(slots, ",")}, {"function", function}}};
  for (const std::string& input : signature.inputs) {
    if (input == "weight" || input == "gradient" || input == "learning_rate" || input == "count" ||
        std::ranges::count(slots, input) > 0)
      continue;
    if (input == "kind" || input == "lr" || !rule.settings.emplace(input, 0.0).second)
      Refuse(Invalid("a hyperparameter cannot be called '", input, "'. Rename it."));
  }
  // Trying it finds a mistake now, and not in the middle of someone's export.
  GraphBuilder builder;
  const auto leaf = [&](DType dtype, const Shape& shape) {
    return builder.Leaf({builder.UniqueName("tried"), {dtype, shape}});
  };
  RuleCall call{BoundSpec::Of(builder, "", rule), leaf(DType::kFloat32, {}), leaf(DType::kInt64, {}),
                leaf(DType::kFloat32, {2, 3}), leaf(DType::kFloat32, {2, 3})};
  for (const std::string& slot : slots) call.slots[slot] = leaf(DType::kFloat32, {2, 3});
  ApplyRuleInGraph(call);
  RegisteredRules()[name] = rule;
}

const Spec* FindRegisteredRule(std::string_view name) {
  const auto found = RegisteredRules().find(name);
  return found == RegisteredRules().end() ? nullptr : &found->second;
}

void ApplyRuleInGraph(RuleCall& call) {
  if (call.settings->kind != "custom") return ApplyRule(call);
  const Function function = Parse(call.settings->Text("function"));
  std::map<std::string, Value> known = {
      {"weight", call.weight}, {"gradient", call.gradient}, {"learning_rate", call.rate}, {"count", call.count}};
  known.insert(call.slots.begin(), call.slots.end());
  known.insert(call.settings.hyperparameters.begin(), call.settings.hyperparameters.end());
  Values inputs;
  for (const std::string& name : function.signature.inputs) {
    if (!known.contains(name)) Refuse(Invalid("'", name, "' of the custom rule is missing."));
    inputs.push_back(known[name]);
  }
  const Values outputs = Instantiate(function, inputs);
  const std::vector<SlotSpec> slots = FindEntry(Rules(), "custom")->slots(*call.settings.spec, call.weight.shape());
  for (const Value output : outputs) {
    if (output.dtype() != DType::kFloat32 || output.shape() != call.weight.shape())
      Refuse(Invalid("each output of the rule's function must be float32 of the weight's shape."));
  }
  call.weight = outputs.at(0);
  for (size_t i = 0; i < slots.size(); ++i) call.slots[slots[i].name] = outputs.at(1 + i);
}

void RegisterGradient(const std::string& domain, const std::string& op, const std::string& function) {
  RegisteredGradients()[{domain, op}] = {"registered", std::bind_front(GradientBy, Parse(function))};
}

}  // namespace onnx_resume
