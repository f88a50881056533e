// The Importer's nodes with subgraphs. Only Scan has a gradient rule, so If and Loop are rewritten where they need one.
#include <algorithm>
#include <ranges>

#include "base/refusal.h"
#include "onnx_ext/expansion/importer.h"
#include "onnx_ext/graph/ops.h"

namespace onnx_resume {
namespace {

bool DrawsAtRandom(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    const auto inside = [](const auto& attribute) {
      const auto* subgraph = std::get_if<Subgraph>(&attribute.second);
      return subgraph && DrawsAtRandom(**subgraph);
    };
    return IsRandom(node) || std::ranges::any_of(node.attributes, inside);
  });
}

// Replaces each name that the node's subgraphs mention.
void RenameInSubgraphs(Node& node, const std::function<void(std::string&)>& rename) {
  for (auto& [key, attribute] : node.attributes) {
    const auto* subgraph = std::get_if<Subgraph>(&attribute);
    if (!subgraph) continue;
    Graph graph = **subgraph;
    for (auto* infos : {&graph.inputs, &graph.outputs, &graph.value_info}) {
      for (ValueInfo& info : *infos) rename(info.name);
    }
    for (NamedTensor& initializer : graph.initializers) rename(initializer.name);
    for (Node& inner : graph.nodes) {
      std::ranges::for_each(inner.inputs, rename);
      std::ranges::for_each(inner.outputs, rename);
      RenameInSubgraphs(inner, rename);
    }
    attribute = std::make_shared<const Graph>(std::move(graph));
  }
}

Strings NamesInSubgraphs(Node node) {
  Strings names;
  RenameInSubgraphs(node, [&](const std::string& name) { names.push_back(name); });
  return names;
}

// Whether its body hands the condition on as it came.
bool KeepsCondition(const Graph& body) {
  std::string name = body.outputs[0].name;
  for (const Node& node : std::views::reverse(body.nodes)) {
    if (node.Is("", "Identity") && node.outputs.at(0) == name) name = node.inputs.at(0);
  }
  return name == body.inputs[1].name;
}

// The same Loop with one more value carried along, which is the number of turns. It stacks nothing.
Node WithCounter(Node loop, Graph body) {
  const TensorType counter{DType::kInt64, Shape{}};
  body.outputs.resize(body.inputs.size() - 1);
  body.nodes.push_back({"Constant", "", {}, {"loop/one"}, {{"value", Tensor::Scalar(DType::kInt64, 1)}}});
  body.nodes.push_back({"Add", "", {"loop/turns", "loop/one"}, {"loop/next_turns"}});
  body.inputs.push_back({"loop/turns", counter});
  body.outputs.push_back({"loop/next_turns", counter});
  loop.outputs.assign(body.outputs.size() - 1, "");
  loop.attributes["body"] = std::make_shared<const Graph>(std::move(body));
  return loop;
}

int64_t SettingOf(const Node& scan, const char* key, size_t index) {
  const auto list = scan.Get<Ints>(key);
  return index < list.size() ? list[index] : 0;
}

Value WithFirstAxis(Value x, int64_t axis) { return axis == 0 ? x : MoveAxis(x, axis, 0); }

// Where it can, the very value that was stacked, so that a backward loop shares the forward loop's work.
Value ItemOf(Value sequence, int64_t index) {
  GraphBuilder& builder = BuilderOf(sequence);
  if (const BuiltNode* stack = MadeBy(sequence, "Concat");
      stack && stack->Int("axis") == 0 && std::ssize(stack->in) == sequence.shape()[0]) {
    const auto is_item = [&](Value part) {
      const BuiltNode* made = MadeBy(part, "Unsqueeze");
      const Tensor* axes = made ? builder.ConstantOf(made->in.at(1)) : nullptr;
      return axes && axes->ToInts() == Ints{0};
    };
    if (std::ranges::all_of(stack->in, is_item)) return MadeBy(stack->in[index], "Unsqueeze")->in[0];
  }
  if (sequence.rank() == 1 && sequence.shape()[0] >= 0 && sequence.Is(Iota(builder, sequence.shape()[0])))
    return builder.Constant(static_cast<double>(index), DType::kInt64);
  const Tensor* known = sequence.rank() == 1 ? builder.ConstantOf(sequence) : nullptr;
  return known ? builder.Constant(known->Rows(index, index + 1).InMemory().Reshaped({})) : Take(sequence, 0, index);
}

}  // namespace

Values Importer::ImportUnrolled(const Node& scan, Values states, const Values& sequences, int64_t turns, Scope scope) {
  const Graph& body = *scan.Get<Subgraph>("body");
  const size_t carried = states.size();
  std::vector<Values> stacks(body.outputs.size() - carried);
  for (int64_t turn = 0; turn < turns; ++turn) {
    for (size_t i = 0; i < carried; ++i) scope[body.inputs[i].name] = states[i];
    for (size_t i = 0; i < sequences.size(); ++i) {
      const bool is_backward = SettingOf(scan, "scan_input_directions", i) != 0;
      scope[body.inputs[carried + i].name] = ItemOf(sequences[i], is_backward ? turns - 1 - turn : turn);
    }
    states = ImportBody(body, scope);
    for (size_t i = 0; i < stacks.size(); ++i) stacks[i].push_back(Unsqueeze(states[carried + i], {0}));
  }
  for (size_t i = 0; i < stacks.size(); ++i) {
    if (SettingOf(scan, "scan_output_directions", i) != 0) std::ranges::reverse(stacks[i]);
    const int64_t axis = SettingOf(scan, "scan_output_axes", i);
    states[carried + i] = axis == 0 ? Concat(stacks[i], 0) : MoveAxis(Concat(stacks[i], 0), 0, axis);
  }
  return states;
}

Values Importer::ImportScan(const Node& node, const Values& inputs, const Scope& scope) {
  const auto body = node.Get<Subgraph>("body");
  const int64_t states = std::ssize(inputs) - node.Int("num_scan_inputs");
  if (!body || states < 0 || body->inputs.size() != inputs.size())
    Refuse(Invalid(node.Label(), " does not fit its body"));
  const auto setting = std::bind_front(SettingOf, std::cref(node));
  Values sequences(inputs.begin() + states, inputs.end());
  int64_t turns = 0;
  for (size_t i = 0; i < sequences.size(); ++i) {
    sequences[i] = WithFirstAxis(sequences[i], setting("scan_input_axes", i));
    if (sequences[i].rank() > 0) turns = std::max(turns, sequences[i].shape()[0]);
  }
  if (turns > 0 && turns <= most_unrolled_)
    return ImportUnrolled(node, {inputs.begin(), inputs.begin() + states}, sequences, turns, scope);
  for (size_t i = 0; i < sequences.size(); ++i) {
    if (setting("scan_input_directions", i) != 0) sequences[i] = Reverse(sequences[i], 0);
  }
  const Value outer_item = item_number_;
  const bool counts_items = DrawsAtRandom(*body) && !sequences.empty();
  if (counts_items) {
    const Dim length = DimOf(sequences[0], 0);
    const Value numbers = Iota(builder_, length);
    sequences.push_back(outer_item ? outer_item * ScalarOf(builder_, length, DType::kInt64) + numbers : numbers);
  }
  Values outputs = builder_.Scan({inputs.begin(), inputs.begin() + states}, sequences, [&](const Values& items) {
    Scope inner = scope;
    if (counts_items) item_number_ = items.back();
    for (size_t i = 0; i < body->inputs.size(); ++i) {
      inner[body->inputs[i].name] = items[i];
      if (!variables_.empty()) differentiated_.insert(items[i].id());
    }
    return ImportBody(*body, inner);
  });
  item_number_ = outer_item;
  for (size_t i = 0; i + states < outputs.size(); ++i) {
    Value& stacked = outputs[i + states];
    if (setting("scan_output_directions", i) != 0) stacked = Reverse(stacked, 0);
    if (const int64_t axis = setting("scan_output_axes", i); axis != 0) stacked = MoveAxis(stacked, 0, axis);
  }
  return outputs;
}

Value Importer::Gated(Value value, Value is_open) {
  if (!IsDifferentiated(value) || !IsFloat(value.dtype())) return value;
  const Value gated = Where(is_open, value, StopGradient(value));
  differentiated_.insert(gated.id());
  return gated;
}

Importer::Scope Importer::Gated(const Node& node, const Scope& scope, Value is_open) {
  Scope inner = scope;
  for (const std::string& name : NamesInSubgraphs(node)) {
    if (scope.contains(name)) inner[name] = Gated(scope.at(name), is_open);
  }
  return inner;
}

Values Importer::ImportBothBranches(const Node& node, Value condition, const Scope& scope) {
  const Value holds = Reshape(condition, {});
  std::vector<Values> results;
  for (const auto& [key, is_taken] : {std::pair("then_branch", holds), std::pair("else_branch", Not(holds))}) {
    const auto branch = node.Get<Subgraph>(key);
    if (!branch) Refuse(Invalid(node.Label(), " has no ", key));
    Scope inner = Gated(node, scope, is_taken);
    results.push_back(ImportBody(*branch, inner));
  }
  Values chosen;
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    const Value a = results[0].at(i);
    const Value b = results[1].at(i);
    const auto may_agree = [](int64_t x, int64_t y) { return x == y || x < 0 || y < 0; };
    if (!builder_.TypeOf(a).shape || !builder_.TypeOf(b).shape || !std::ranges::equal(a.shape(), b.shape(), may_agree))
      return {};
    chosen.push_back(Select(holds, a, IsStatic(a.shape()) && a.shape() == b.shape() ? b : ReshapeTo(b, DimsOf(a))));
  }
  return chosen;
}

// As a Scan over its turns. If their number depends on a condition, the Loop itself is run first to count them.
Values Importer::ImportLoopAsScan(const Node& node, const Values& inputs, const Scope& scope) {
  const auto given = node.Get<Subgraph>("body");
  if (!given || inputs.size() < 2 || given->inputs.size() != inputs.size() || given->outputs.size() + 1 < inputs.size())
    Refuse(Invalid(node.Label(), " does not fit its body"));
  Values states(inputs.begin() + 2, inputs.end());
  if (std::ranges::any_of(states, [&](Value state) { return !builder_.TypeOf(state).shape; })) return {};
  const Tensor* starts = inputs[1] ? builder_.ConstantOf(inputs[1]) : nullptr;
  Value turns = inputs[0];
  if (!turns || (inputs[1] && !(starts && starts->Item() != 0 && KeepsCondition(*given)))) {
    if (DrawsAtRandom(*given)) return {};
    Values counted = inputs;
    counted.push_back(builder_.Constant(0, DType::kInt64));
    turns = ImportAsItIs(WithCounter(node, *given), counted, scope).back();
    builder_.SetType(turns, {DType::kInt64, Shape{}});
  }
  Graph body = *given;
  body.initializers.push_back({body.inputs[1].name, Tensor::Scalar(DType::kBool, 1)});
  body.inputs.push_back(body.inputs[0]);
  body.inputs.erase(body.inputs.begin(), body.inputs.begin() + 2);
  body.outputs.erase(body.outputs.begin());
  const Node scan{.op = "Scan",
                  .attributes = {{"body", std::make_shared<const Graph>(std::move(body))}, {"num_scan_inputs", 1}},
                  .name = node.name};
  Values operands = states;
  if (const Tensor* known = builder_.ConstantOf(turns); known && known->Item() > 0) {
    operands.push_back(Iota(builder_, known->ToInts().at(0)));
    return ImportScan(scan, operands, scope);
  }
  // ONNX Runtime's Scan needs an item, so a Loop without a turn takes one for nothing.
  const Value count = Max(Reshape(turns, {}), 0);
  const Value has_turns = Greater(count, 0);
  for (Value& operand : operands) operand = Gated(operand, has_turns);
  operands.push_back(Iota(builder_, Dim(Reshape(Max(count, 1), {1}))));
  Values outputs = ImportScan(scan, operands, Gated(node, scope, has_turns));
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i] = i < states.size() ? Select(has_turns, outputs[i], states[i])
                                   : Slice(outputs[i], 0, 0, Dim(Reshape(count, {1})));
  }
  return outputs;
}

Values Importer::ImportControlFlow(const Node& node, const Values& inputs, const Scope& scope) {
  const auto is_outer_variable = [&](const std::string& name) {
    return scope.contains(name) && IsDifferentiated(scope.at(name));
  };
  const bool needs_gradient = !variables_.empty() && (std::ranges::any_of(NamesInSubgraphs(node), is_outer_variable) ||
                                                      std::ranges::any_of(node.inputs, is_outer_variable));
  Values rewritten;
  if (needs_gradient && node.Is("", "Loop")) rewritten = ImportLoopAsScan(node, inputs, scope);
  // A branch may be invalid for the shapes with which it is not taken.
  if (needs_gradient && node.Is("", "If"))
    rewritten = Attempt([&] { return ImportBothBranches(node, inputs.at(0), scope); }).value_or(Values());
  if (std::ranges::any_of(rewritten, [](Value each) { return IsFloat(each.dtype()); })) return rewritten;
  return ImportAsItIs(node, inputs, scope);
}

Values Importer::ImportAsItIs(Node node, const Values& inputs, const Scope& scope) {
  Values captured;
  std::map<std::string, std::string> local;
  RenameInSubgraphs(node, [&](std::string& name) {
    if (name.empty()) return;
    if (scope.contains(name)) {
      name = builder_.NameOf(captured.emplace_back(scope.at(name)));
    } else {
      if (!local.contains(name)) local[name] = builder_.UniqueName(name);
      name = local[name];
    }
  });
  std::vector<TensorType> types(node.outputs.size());
  if (const auto branch = node.Get<Subgraph>("then_branch")) {
    for (size_t i = 0; i < types.size(); ++i) types[i].dtype = branch->outputs.at(i).type.dtype;
  }
  return builder_.Add(node, inputs, types, captured);
}

}  // namespace onnx_resume
