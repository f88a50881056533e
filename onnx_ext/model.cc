#include "onnx_ext/model.h"

#include <absl/strings/str_cat.h>

#include <set>

namespace onnx_resume {
namespace {

template <typename T>
void Append(std::vector<T>& to, const std::vector<T>& from) {
  to.insert(to.end(), from.begin(), from.end());
}

template <typename Pointer, typename AnyModel>
std::map<std::string, Pointer> CollectInitializers(AnyModel& model) {
  std::map<std::string, Pointer> found;
  for (auto& [name, tensor] : model.graph.initializers) found[name] = &tensor;
  for (auto& training : model.training) {
    for (auto& [name, tensor] : training.algorithm.initializers) found[name] = &tensor;
  }
  return found;
}

}  // namespace

std::string Node::Label() const {
  return absl::StrCat(domain, domain.empty() ? "" : ".", op, " (",
                      name.empty() ? "making " + (outputs.empty() ? "nothing" : outputs[0]) : name, ")");
}

void ForEachNode(const Graph& graph, absl::FunctionRef<void(const Node&)> visit) {
  for (const Node& node : graph.nodes) {
    visit(node);
    for (const auto& [key, attribute] : node.attributes) {
      if (const auto* subgraph = std::get_if<Subgraph>(&attribute)) ForEachNode(**subgraph, visit);
    }
  }
}

Model NewModel(int64_t opset) {
  const std::map<int64_t, int64_t> ir_by_last_opset = {{18, 8},  {20, 9},  {22, 10},
                                                       {23, 11}, {24, 12}, {kNewestOpset, 13}};
  return {.ir_version = ir_by_last_opset.lower_bound(std::min(opset, kNewestOpset))->second,
          .opsets = {{"", opset}},
          .producer = kOwnProducer};
}

std::map<std::string, Tensor*> InitializersOf(Model& model) { return CollectInitializers<Tensor*>(model); }
std::map<std::string, const Tensor*> InitializersOf(const Model& model) {
  return CollectInitializers<const Tensor*>(model);
}

Model Concatenated(const Model& model, const Training& training) {
  Model joined{model.ir_version, model.opsets, model.graph, {}, model.functions, {}, model.producer, model.rest};
  Graph& graph = joined.graph;
  // Hand-built algorithms often list as inputs the values that they take from the inference graph.
  std::set<std::string> defined;
  for (const ValueInfo& input : graph.inputs) defined.insert(input.name);
  for (const NamedTensor& initializer : graph.initializers) defined.insert(initializer.name);
  for (const Node& node : graph.nodes) defined.insert(node.outputs.begin(), node.outputs.end());
  for (const ValueInfo& input : training.algorithm.inputs) {
    if (!defined.contains(input.name)) graph.inputs.push_back(input);
  }
  Append(graph.outputs, training.algorithm.outputs);
  Append(graph.value_info, training.algorithm.value_info);
  Append(graph.initializers, training.algorithm.initializers);
  Append(graph.nodes, training.algorithm.nodes);
  return joined;
}

Model Concatenated(const Model& model) {
  const Training none;
  return Concatenated(model, model.training.empty() ? none : model.training[0]);
}

std::vector<ValueInfo> DataInputs(const Model& model, const Graph& graph) {
  const auto initializers = InitializersOf(model);
  std::vector<ValueInfo> inputs = graph.inputs;
  std::erase_if(inputs, [&](const ValueInfo& input) { return initializers.contains(input.name); });
  return inputs;
}

std::set<std::string> InputsWithDefaults(const Model& model) {
  const auto initializers = InitializersOf(model);
  std::set<std::string> names;
  const auto add = [&](const Graph& graph) {
    for (const ValueInfo& input : graph.inputs) {
      if (initializers.contains(input.name)) names.insert(input.name);
    }
  };
  add(model.graph);
  for (const Training& training : model.training) add(training.algorithm);
  return names;
}

}  // namespace onnx_resume
