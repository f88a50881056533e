#include "onnx_ext/lower/fused_graph.h"

#include <algorithm>

#include "onnx_ext/lower/fusion.h"
#include "onnx_ext/run/build_model.h"

namespace onnx_resume {
namespace {

class FusedWriter {
 public:
  explicit FusedWriter(GraphBuilder& builder) : builder_(builder) {}

  // With `outer_constants`, the graph is a body. It takes its constants from outside, and lists them there.
  void Write(std::vector<BuiltNode> nodes, const Values& outputs, Graph& graph, Values* outer_constants = nullptr) {
    for (BuiltNode& node : nodes) {
      if (node.body) FuseBody(node, *node.body);
    }
    graph.nodes.clear();
    for (BuiltNode& node : Fused(std::move(nodes), outputs)) {
      if (outer_constants && node.Is("", "Constant")) {
        outer_constants->push_back(node.out[0]);
        continue;
      }
      for (const Value result : node.domain == kKernelDomain ? node.out : Values())
        graph.value_info.push_back(builder_.InfoOf(result));
      graph.nodes.push_back(WithNames(std::move(node)));
    }
  }

 private:
  void FuseBody(BuiltNode& scan, const ScanBody& body) {
    const int index = builder_.ProducerOf(scan.out[0]);
    scan.attributes = builder_.Export({index}, /*standard_only=*/true).at(0).attributes;
    std::vector<BuiltNode> nodes;
    for (const int inner : builder_.Ancestors(body.outputs, builder_.node(index).in, /*values_only=*/true)) {
      if (std::ranges::binary_search(body.nodes, inner)) nodes.push_back(WithoutMarker(builder_.node(inner)));
    }
    Graph graph = *scan.Get<Subgraph>("body");
    Write(std::move(nodes), body.outputs, graph, &scan.in);
    scan.attributes["body"] = std::make_shared<const Graph>(std::move(graph));
  }

  Node WithNames(BuiltNode node) const {
    const auto name_of = [&](Value value) { return value ? builder_.NameOf(value) : ""; };
    // The last inputs of a node with a subgraph are those that it reads by name.
    node.inputs.resize(node.inputs.empty() && node.domain == kKernelDomain ? node.in.size() : node.inputs.size());
    std::transform(node.in.begin(), node.in.begin() + std::ssize(node.inputs), node.inputs.begin(), name_of);
    node.outputs.resize(node.out.size());
    std::ranges::transform(node.out, node.outputs.begin(), name_of);
    if (!node.name.starts_with(kBatchCheck)) node.name.clear();
    return std::move(static_cast<Node&>(node));
  }

  GraphBuilder& builder_;
};

}  // namespace

BuiltNode WithoutMarker(const BuiltNode& node) {
  return IsGradientMarker(node) ? BuiltNode{{.op = "Identity", .inputs = {""}}, {node.in[0]}, node.out} : node;
}

void WriteFused(GraphBuilder& builder, std::vector<BuiltNode> nodes, const Values& outputs, Graph& graph) {
  FusedWriter(builder).Write(std::move(nodes), outputs, graph);
}

}  // namespace onnx_resume
