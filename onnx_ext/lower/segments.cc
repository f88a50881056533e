#include "onnx_ext/lower/segments.h"

#include <algorithm>

namespace onnx_resume {
namespace {

// Up to it, one model opens soon enough, and keeps more of the runtime's optimizations.
constexpr size_t kMostUncut = 4000;
// Cuts cost a model with large weights a tenth of each step, which outweighs a few seconds of start-up.
constexpr size_t kMostUncutIfHeavy = 20000;
constexpr size_t kHeavyElementsPerNode = 1000;
constexpr size_t kSegmentNodes = 1000;

bool IsWorthCutting(const Graph& graph, size_t node_count) {
  size_t elements = 0;
  for (const ValueInfo& input : graph.inputs) {
    const std::optional<Shape>& shape = input.type.shape;
    if (shape && IsStatic(*shape)) elements += ElementCount(*shape);
  }
  return node_count > (elements >= node_count * kHeavyElementsPerNode ? kMostUncutIfHeavy : kMostUncut);
}

// With the outer values that its subgraphs read, among those that they define themselves.
Strings NamesReadBy(const Node& node) {
  Strings names = node.inputs;
  for (const auto& [key, attribute] : node.attributes) {
    const auto* subgraph = std::get_if<Subgraph>(&attribute);
    if (!subgraph) continue;
    ForEachNode(**subgraph,
                [&](const Node& inner) { names.insert(names.end(), inner.inputs.begin(), inner.inputs.end()); });
  }
  return names;
}

class Cutter {
 public:
  Cutter(const Model& model, const GraphBuilder& builder) : model_(model) {
    for (int index = 0; index < builder.node_count(); ++index) {
      for (const Value result : builder.node(index).out) value_named_[builder.NameOf(result)] = result;
    }
    for (const ValueInfo& input : model.graph.inputs) inputs_[input.name] = &input;
    for (const ValueInfo& info : model.graph.value_info) stated_[info.name] = &info;
    for (const NamedTensor& initializer : model.graph.initializers) initializers_[initializer.name] = &initializer;
  }

  // Empty if a value between two segments has no known type.
  std::vector<Model> Cut(size_t length) && {
    for (size_t count = 0; const Node& node : model_.graph.nodes) {
      if (node.Is("", "Constant")) {
        constants_[node.outputs.at(0)] = &node;
        continue;
      }
      if (count++ % length == 0) StartSegment();
      for (const std::string& name : NamesReadBy(node)) Provide(name);
      Graph& graph = segments_.back().graph;
      for (const std::string& name : graph.nodes.emplace_back(node).outputs) {
        if (name.empty()) continue;
        made_in_[name] = segments_.size() - 1;
        present_.insert(name);
        if (stated_.contains(name)) graph.value_info.push_back(*stated_[name]);
      }
    }
    for (const ValueInfo& output : model_.graph.outputs) HandOn(output);
    return has_types_ ? std::move(segments_) : std::vector<Model>();
  }

 private:
  void StartSegment() {
    segments_.push_back({.ir_version = model_.ir_version, .opsets = model_.opsets, .graph = {model_.graph.name}});
    present_.clear();
  }

  void Provide(const std::string& name) {
    if (!present_.insert(name).second) return;
    Graph& graph = segments_.back().graph;
    if (constants_.contains(name)) graph.nodes.push_back(*constants_[name]);
    if (initializers_.contains(name)) graph.initializers.push_back(*initializers_[name]);
    if (inputs_.contains(name)) graph.inputs.push_back(*inputs_[name]);
    if (!made_in_.contains(name)) return;
    const Value value = value_named_.at(name);
    has_types_ &= value.dtype() != DType::kUnknown;
    HandOn(graph.inputs.emplace_back(BuilderOf(value).InfoOf(value)));
  }

  void HandOn(const ValueInfo& info) {
    if (handed_on_.insert(info.name).second) segments_[made_in_.at(info.name)].graph.outputs.push_back(info);
  }

  const Model& model_;
  absl::flat_hash_map<std::string_view, Value> value_named_;
  absl::flat_hash_map<std::string_view, const ValueInfo*> inputs_;
  absl::flat_hash_map<std::string_view, const ValueInfo*> stated_;
  absl::flat_hash_map<std::string_view, const NamedTensor*> initializers_;
  absl::flat_hash_map<std::string_view, const Node*> constants_;
  absl::flat_hash_map<std::string, size_t> made_in_;
  absl::flat_hash_set<std::string> present_;  // In the last segment.
  absl::flat_hash_set<std::string> handed_on_;
  std::vector<Model> segments_;
  bool has_types_ = true;
};

}  // namespace

Segments CutIntoSegments(Model model, const GraphBuilder& builder, size_t most_segments) {
  Segments segments;
  for (const ValueInfo& input : model.graph.inputs) segments.inputs.push_back(input.name);
  for (const ValueInfo& output : model.graph.outputs) segments.outputs.push_back(output.name);
  const size_t count = model.graph.nodes.size() - std::ranges::count(model.graph.nodes, "Constant", &Node::op);
  if (most_segments > 1 && IsWorthCutting(model.graph, count))
    segments.models = Cutter(model, builder).Cut(std::max(kSegmentNodes, count / most_segments + 1));
  if (segments.models.empty()) segments.models.push_back(std::move(model));
  return segments;
}

}  // namespace onnx_resume
