#include "onnx_ext/run/extensions.h"

#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>

#include <algorithm>

#include "base/refusal.h"
#include "onnx_ext/expansion/importer.h"
#include "onnx_ext/expansion/plain_forms.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "optimizers/custom_rule.h"
#include "optimizers/update.h"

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
  importer.Intercept(InPlainForm);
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

using Named = std::map<std::string, Value>;

Named ValuesOf(const RuleCall& call) {
  Named known = {
      {"weight", call.weight}, {"gradient", call.gradient}, {"learning_rate", call.rate}, {"count", call.count}};
  for (const Named* more : {&call.slots, &call.shared, &call.settings.hyperparameters})
    known.insert(more->begin(), more->end());
  return known;
}

Values CallByName(const Function& function, const Named& known) {
  Values inputs;
  for (const std::string& name : function.signature.inputs) {
    if (!known.contains(name)) Refuse(Invalid("the function ", function.signature.op, " cannot read '", name, "'."));
    inputs.push_back(known.at(name));
  }
  if (inputs.empty()) Refuse(Invalid("the function ", function.signature.op, " has no input."));
  return Instantiate(function, inputs);
}

// Each of `replaced` takes the next output.
void TakeOutputs(const Function& function, const Values& outputs,
                 const std::vector<std::pair<std::string, Value*>>& replaced) {
  if (outputs.size() != replaced.size()) {
    const auto name = [](std::string* text, const auto& each) { *text += each.first; };
    Refuse(Invalid("the function ", function.signature.op, " needs ", replaced.size(),
                   " outputs, in this order: ", absl::StrJoin(replaced, ", ", name), "."));
  }
  for (size_t i = 0; const auto& [name, old] : replaced) {
    const Value next = outputs[i++];
    if (next.dtype() != old->dtype() || BuilderOf(next).TypeOf(next).shape != old->shape()) {
      Refuse(Invalid("the output of ", function.signature.op, " for '", name, "' must be ", NameOf(old->dtype()),
                     ShapeText(old->shape()), ", as that input is."));
    }
    *old = next;
  }
}

// Its inputs are learning_rate_<i>, weight_<i>, gradient_<i>, <hyperparameter>_<i> and slot_<i>_<name> for call i,
// and shared_<name>. An output is next_<input>.
Named ApplyTraced(std::vector<RuleCall>& calls) {
  const Spec& rule = *calls[0].settings.spec;
  const Function function = rule.Has("function") ? Parse(rule.Text("function")) : Function();
  const auto is_weight = [](const std::string& name) { return name.starts_with("weight_"); };
  if (std::ranges::count_if(function.signature.inputs, is_weight) != std::ssize(calls)) {
    Refuse(Unsupported(rule.Text("name"), " was traced with other weights than the run now trains. Export the live ",
                       "optimizer again, with requires_grad=False on each weight that is not trained."));
  }
  Named shared;
  for (const SlotSpec& state : DeclaredTensors(rule.Text(kSharedState), {}))
    shared[state.name] = calls[0].shared.at(state.name);
  std::map<std::string, Value*> values;
  for (auto& [name, value] : shared) values["shared_" + name] = &value;
  for (size_t i = 0; i < calls.size(); ++i) {
    RuleCall& call = calls[i];
    values.insert({{absl::StrCat("learning_rate_", i), &call.rate},
                   {absl::StrCat("weight_", i), &call.weight},
                   {absl::StrCat("gradient_", i), &call.gradient}});
    for (auto& [key, value] : call.settings.hyperparameters) values[absl::StrCat(key, "_", i)] = &value;
    for (auto& [name, value] : call.slots) values[absl::StrCat("slot_", i, "_", name)] = &value;
  }
  Named known;
  for (const auto& [name, value] : values) known[name] = *value;
  std::vector<std::pair<std::string, Value*>> replaced;
  for (const std::string& output : function.signature.outputs) {
    const auto found = values.find(std::string(absl::StripPrefix(output, "next_")));
    if (found == values.end()) Refuse(Invalid("the output '", output, "' of ", rule.Text("name"), " is no state."));
    replaced.emplace_back(*found);
  }
  Values outputs = CallByName(function, known);
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = Cast(outputs[i], replaced[i].second->dtype());
  TakeOutputs(function, outputs, replaced);
  return shared;
}

// It finds a mistake now, and not in the middle of someone's export.
void TryOnSmallWeight(const Spec& rule) {
  Run run{.parameters = {{"w", Tensor::Filled(DType::kFloat32, {2, 3}, 0)}},
          .optimizers = {{.name = "optimizer", .groups = {{.name = "group", .rule = rule, .parameters = {0}}}}}};
  StartFresh(run.optimizers[0], run.parameters);
  GraphBuilder builder;
  Named state = {{"w", builder.Leaf(NamedTensor{"w", run.parameters[0].value})}};
  for (const NamedTensor& tensor : OptimizerState(run)) state[tensor.name] = builder.Leaf(tensor);
  BuildUpdate(run, state, {{"w", {state["w"]}}}, {ApplyRuleInGraph, AdvanceInGraph});
}

}  // namespace

void RegisterRule(const RuleDefinition& definition) {
  const std::string slots = JoinDeclarations(definition.slots);
  const std::string state = JoinDeclarations(definition.state);
  Spec rule{kCustomRule, {{"name", definition.name}, {"slots", slots}, {"function", definition.update}}};
  if (state.empty() != definition.advance.empty() || (state.empty() && !definition.measure.empty()))
    Refuse(Invalid("an update rule needs both `state` and `advance`, or neither. `measure` needs both."));
  std::set<std::string> given = {"weight", "gradient", "learning_rate", "count"};
  const auto give = [&](const std::string& name) {
    if (!given.insert(name).second)
      Refuse(Invalid("the update rule has two tensors with the name '", name, "'. Rename one."));
  };
  constexpr size_t kMostAxes = 16;
  for (const SlotSpec& slot : DeclaredTensors(slots, Shape(kMostAxes, 1))) give(slot.name);
  for (const SlotSpec& tensor : DeclaredTensors(state, {}))
    std::ranges::for_each(Strings{tensor.name, "next_" + tensor.name}, give);
  Strings inputs = Parse(definition.update).signature.inputs;
  for (const auto& [key, text] :
       {std::pair(kSharedMeasure, definition.measure), {kSharedAdvance, definition.advance}}) {
    if (text.empty()) continue;
    rule.settings.insert({{kSharedState, state}, {key, text}});
    const Node signature = Parse(text).signature;
    std::ranges::copy(signature.inputs, std::back_inserter(inputs));
    if (key == std::string_view(kSharedMeasure)) std::ranges::for_each(signature.outputs, give);
  }
  for (const std::string& input : inputs) {
    if (!given.insert(input).second) continue;
    if (input == "kind" || input == "lr" || FindDeclared(kCustomRule, input))
      Refuse(Invalid("a hyperparameter cannot be called '", input, "'. Rename it."));
    rule.settings[input] = 0.0;
  }
  // A rule that declares shapes may be only for some weights.
  if (slots.find('[') == std::string::npos && state.find('?') == std::string::npos) TryOnSmallWeight(rule);
  RegisteredRules()[definition.name] = rule;
}

const Spec* FindRegisteredRule(std::string_view name) {
  const auto found = RegisteredRules().find(name);
  return found == RegisteredRules().end() ? nullptr : &found->second;
}

void ApplyRuleInGraph(RuleCall& call) {
  if (call.settings->kind != kCustomRule) return ApplyRule(call);
  const Function function = Parse(call.settings->Text("function"));
  std::vector<std::pair<std::string, Value*>> replaced = {{"weight", &call.weight}};
  for (const SlotSpec& slot : DeclaredTensors(call.settings->Text("slots"), call.weight.shape()))
    replaced.emplace_back(slot.name, &call.slots.at(slot.name));
  TakeOutputs(function, CallByName(function, ValuesOf(call)), replaced);
}

std::map<std::string, Value> AdvanceInGraph(std::vector<RuleCall>& calls) {
  const RuleCall& first = calls.at(0);
  if (first.settings->kind == kTracedRule) return ApplyTraced(calls);
  Named known = {{"learning_rate", first.rate}, {"count", first.count}};
  for (const Named* more : {&first.shared, &first.settings.hyperparameters}) known.insert(more->begin(), more->end());
  if (first.settings->Has(kSharedMeasure)) {
    const Function measure = Parse(first.settings->Text(kSharedMeasure));
    for (const RuleCall& call : calls) {
      for (size_t i = 0; const Value term : CallByName(measure, ValuesOf(call))) {
        const auto [sum, is_first] = known.emplace(measure.signature.outputs[i++], term);
        if (is_first) continue;
        if (term.shape() != sum->second.shape())
          Refuse(Invalid("'", sum->first, "' is added up over the weights, so it must have one shape for all."));
        sum->second = sum->second + term;
      }
    }
  }
  if (!first.settings->Has(kSharedAdvance))
    Refuse(Invalid("the custom update rule has state, but no function to advance it."));
  const Function advance = Parse(first.settings->Text(kSharedAdvance));
  Named next;
  std::vector<std::pair<std::string, Value*>> replaced;
  for (const SlotSpec& state : DeclaredTensors(first.settings->Text(kSharedState), {}))
    replaced.emplace_back(state.name, &(next[state.name] = first.shared.at(state.name)));
  TakeOutputs(advance, CallByName(advance, known), replaced);
  return next;
}

void RegisterGradient(const std::string& domain, const std::string& op, const std::string& function) {
  RegisteredGradients()[{domain, op}] = {"registered", std::bind_front(GradientBy, Parse(function))};
}

}  // namespace onnx_resume
