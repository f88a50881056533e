#include "onnx_ext/expansion/importer.h"

#include <algorithm>

#include "base/refusal.h"
#include "base/registry.h"
#include "onnx_ext/expansion/corrections.h"
#include "onnx_ext/expansion/expansions.h"
#include "onnx_ext/expansion/standard_optimizers.h"
#include "onnx_ext/gradient/differentiate.h"
#include "onnx_ext/gradient/rules.h"

namespace onnx_resume {
namespace {

bool HasSubgraph(const Node& node) {
  return std::ranges::any_of(node.attributes,
                             [](const auto& entry) { return std::holds_alternative<Subgraph>(entry.second); });
}

Tensor ConstantValue(const Node& node) {
  const auto& [key, value] = *node.attributes.begin();
  if (key == "value") return std::get<Tensor>(value);
  if (key == "value_float") return Tensor::Scalar(DType::kFloat32, std::get<float>(value));
  if (key == "value_int") return Tensor::FromInts({}, Ints{std::get<int64_t>(value)});
  if (const auto* ints = std::get_if<Ints>(&value)) return Tensor::FromInts({std::ssize(*ints)}, *ints);
  const auto* floats = std::get_if<std::vector<float>>(&value);
  if (!floats) Refuse(Unsupported(node.Label(), " is not a dense tensor of numbers"));
  return Tensor::FromDoubles(DType::kFloat32, {std::ssize(*floats)},
                             std::vector<double>(floats->begin(), floats->end()));
}

}  // namespace

Importer::Importer(GraphBuilder& builder, const Graph& graph, std::function<double(float)> widen, bool dropout)
    : builder_(builder),
      graph_(graph),
      widen_(std::move(widen)),
      dropout_(dropout),
      shapes_(builder),
      sequences_(builder) {
  for (const Node& node : graph.nodes) {
    if (!node.Is(kTrainingDomain, "Gradient")) continue;
    for (const std::string& name : node.Get<Strings>("xs")) variables_.insert(name);
    // A constant that is held at its own value may stay a constant.
    const auto zs = node.Get<Strings>("zs");
    const bool at_own_values =
        zs.size() <= node.inputs.size() && std::equal(zs.rbegin(), zs.rend(), node.inputs.rbegin());
    for (const std::string& name : zs) (at_own_values ? held_ : variables_).insert(name);
  }
  for (const auto* infos : {&graph.value_info, &graph.outputs}) {
    for (const ValueInfo& info : *infos) declared_[info.name] = &info;
  }
}

Value Importer::Find(const Scope& scope, const std::string& name) {
  const auto found = scope.find(name);
  if (found == scope.end()) Refuse(Invalid("no input, initializer or earlier node gives '", name, "'"));
  return found->second;
}

void Importer::Run() {
  for (const auto& [name, value] : scope_) {
    if (IsVariable(name)) differentiated_.insert(value.id());
  }
  ImportAll(graph_.nodes, scope_);
}

void Importer::ImportAll(const std::vector<Node>& nodes, Scope& scope) {
  const bool top_level = &scope == &scope_;
  for (const Node& node : nodes) {
    Values inputs;
    for (const std::string& name : node.inputs) inputs.push_back(name.empty() ? Value() : Find(scope, name));
    const Values outputs = Import(node, inputs, scope);
    const bool differentiated = HasSubgraph(node) || std::ranges::any_of(inputs, [&](Value input) {
                                  return differentiated_.contains(input.id());
                                });
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const std::string& name = node.outputs[i];
      if (name.empty()) continue;
      if (top_level) ApplyDeclaredShape(name, outputs.at(i));
      // A variable must not be merged with an equal value that is not one.
      const bool variable = top_level && (IsVariable(name) || held_.contains(name));
      const Value value = scope[name] = variable ? builder_.Distinct(outputs.at(i)) : outputs.at(i);
      const bool varies = !builder_.ConstantOf(value) && (IsFloat(value.dtype()) || value.dtype() == DType::kUnknown);
      if ((differentiated || variable) && varies) differentiated_.insert(value.id());
    }
  }
}

void Importer::ApplyDeclaredShape(const std::string& name, Value value) {
  if (!builder_.TypeOf(value).shape && declared_.contains(name) && declared_[name]->type.shape) {
    builder_.SetType(value, declared_[name]->type);
  }
}

Values Importer::Import(const Node& node, const Values& inputs, Scope& scope) {
  if (Values outputs = interceptor_ ? interceptor_(node, inputs) : Values(); !outputs.empty()) return outputs;
  if (node.Is(kTrainingDomain, "Gradient"))
    return At(node.Label(), [&] { return ImportGradient(node, inputs, scope); });
  if (IsStandardOptimizer(node)) {
    const StandardOptimizer optimizer = ReadStandardOptimizer(node, widen_);
    if (!rate_) rate_ = RateOfUpdate(optimizer, inputs);
    return At(node.Label(), [&] { return ExpandStandardOptimizer(optimizer, inputs); });
  }
  if (IsGradientMarker(node)) {
    if (inputs.size() != (node.op == "WithGradient" ? 4 : 1) || !std::ranges::all_of(inputs, &Value::operator bool))
      Refuse(Invalid(node.Label(), " has the wrong number of inputs. Fix the program that wrote it."));
    return builder_.Add({node.op, kOwnDomain}, inputs, {builder_.TypeOf(inputs[0])});
  }
  if (node.Is("", "Constant") && !node.attributes.empty()) return {builder_.Constant(ConstantValue(node))};
  if (node.Is("", "Scan")) return ImportScan(node, inputs, scope);
  if (const Tensor* condition = node.Is("", "If") ? builder_.ConstantOf(inputs.at(0)) : nullptr) {
    const auto branch = node.Get<Subgraph>(condition->Item() != 0 ? "then_branch" : "else_branch");
    if (branch) return ImportBody(*branch, scope);
  }
  if (HasSubgraph(node)) return ImportControlFlow(node, inputs, scope);
  if (const Value resolved = sequences_.Resolve(node, inputs)) return {resolved};
  if (Values outputs = Corrected(node, inputs); !outputs.empty()) return outputs;
  const bool is_pool = (node.Is("", "MaxPool") || node.Is("", "AveragePool")) && builder_.TypeOf(inputs.at(0)).shape;
  return ImportPlain(is_pool ? WithPlainPads(node, inputs[0]) : node, inputs);
}

Values Importer::ImportBody(const Graph& body, Scope& scope) {
  for (const auto& [name, tensor] : body.initializers) scope[name] = builder_.Constant(tensor);
  ImportAll(body.nodes, scope);
  Values results;
  for (const ValueInfo& output : body.outputs) results.push_back(Find(scope, output.name));
  return results;
}

Values Importer::ImportPlain(const Node& node, const Values& inputs) {
  Node copy{node.op, node.domain, {}, node.outputs, node.attributes, node.name};
  // Only the type of its second input matters, so that must not look like a path for gradients.
  if (node.Is("", "CastLike") && inputs.at(1).dtype() != DType::kUnknown) {
    return ImportPlain({"Cast", "", {""}, node.outputs, {{"to", static_cast<int64_t>(inputs[1].dtype())}}},
                       {inputs[0]});
  }
  // Without axes, its rank would depend on the size of the batch.
  if (node.Is("", "Squeeze") && inputs.size() == 1 && !IsStatic(builder_.TypeOf(inputs[0]).shape.value_or(Shape{}))) {
    Ints axes = AxisRange(0, inputs[0].rank());
    std::erase_if(axes, [&](int64_t axis) { return inputs[0].shape()[axis] != 1; });
    return {Squeeze(inputs[0], axes)};
  }
  if (node.Is("", "Dropout")) {
    if (!dropout_ || inputs.size() < 3) return {inputs.at(0), Full(builder_, DimsOf(inputs[0]), 1, DType::kBool)};
    copy.outputs.resize(2);  // The gradient needs the mask.
  }
  const auto is_differentiated = [&](Value input) { return differentiated_.contains(input.id()); };
  if (kept_ ? !kept_->contains(node.op) : !FindGradientRule(node) && std::ranges::any_of(inputs, is_differentiated)) {
    if (const Expansion* expansion = node.domain.empty() ? FindEntry(Expansions(), node.op) : nullptr) {
      return At(node.Label(), [&] { return expansion->expand(node, inputs); });
    }
    // ONNX's own function moves the classes to a middle axis, where a softmax is several times slower.
    if (node.Is("", "SoftmaxCrossEntropyLoss")) {
      Values operands = inputs;
      operands[0] = LogSoftmax(inputs[0], 1);
      differentiated_.insert(operands[0].id());
      const Node likelihood{"NegativeLogLikelihoodLoss", "", node.inputs, {node.outputs[0]}, node.attributes};
      return {ImportPlain(likelihood, operands)[0], operands[0]};
    }
    Node typed = node;
    for (size_t i = 0; i < inputs.size(); ++i) typed.inputs[i] = inputs[i] ? builder_.NameOf(inputs[i]) : "";
    if (const auto function = builder_.schemas().Expand(typed)) return ImportFunction(*function, node, inputs);
  }
  Values outputs = builder_.Add(copy, inputs);
  // An operator that only its runtime knows is taken to keep the type of its first input, unless the file declares one.
  if (outputs[0].dtype() == DType::kUnknown && RegisteredGradients().contains({node.domain, node.op})) {
    builder_.SetType(outputs[0], declared_.contains(node.outputs[0]) ? declared_[node.outputs[0]]->type
                                                                     : builder_.TypeOf(inputs.at(0)));
  }
  if (node.domain.empty()) outputs[0] = shapes_.Follow(node, inputs, outputs[0]);
  return outputs;
}

Values Importer::ImportFunction(const Function& function, const Node& node, const Values& inputs) {
  Scope scope;
  for (size_t i = 0; i < function.signature.inputs.size(); ++i)
    scope[function.signature.inputs[i]] = i < inputs.size() ? inputs[i] : Value();
  ImportAll(function.nodes, scope);
  Values outputs;
  for (size_t i = 0; i < node.outputs.size(); ++i) outputs.push_back(scope[function.signature.outputs.at(i)]);
  return outputs;
}

Values Importer::ImportGradient(const Node& node, const Values& inputs, const Scope& scope) {
  Strings names = node.Get<Strings>("xs");
  const size_t count = names.size();
  for (const std::string& name : node.Get<Strings>("zs")) names.push_back(name);
  if (names.size() != inputs.size() || node.outputs.size() > count) {
    Refuse(Invalid("it needs one input for each name in xs and zs, and one output for each name in xs"));
  }
  Values named;
  for (const std::string& name : names) named.push_back(Find(scope, name));
  Value y = Find(scope, node.Get<std::string>("y"));
  if (!objective_) objective_ = y;

  // The inputs say where to take the gradient. Usually they are the named values themselves.
  Values point = named;
  absl::flat_hash_map<int, Value> replaced;
  for (size_t i = 0; i < names.size(); ++i) {
    if (!inputs[i].Is(named[i])) point[i] = replaced[named[i].id()] = builder_.Distinct(inputs[i]);
  }
  if (!replaced.empty()) {
    builder_.Replay(builder_.Ancestors({y}, named), replaced);
    if (replaced.contains(y.id())) y = replaced[y.id()];
  }
  const auto split = point.begin() + static_cast<int64_t>(count);
  builder_.SetPrefix("backward/");
  Values gradients = Differentiate({y}, {FullLike(y, 1)}, {point.begin(), split}, {split, point.end()});
  builder_.SetPrefix("");
  for (size_t i = 0; i < count; ++i) {
    if (!gradients[i]) gradients[i] = FullLike(point[i], 0);
    if (change_gradient_) gradients[i] = change_gradient_(gradients[i]);
  }
  gradients_.insert(gradients_.end(), gradients.begin(), gradients.end());
  return gradients;
}

}  // namespace onnx_resume
