#include "onnx_ext/proto/old_opsets.h"

#include <algorithm>

namespace onnx_resume {
namespace {

// Also in subgraphs. `replace` adds what stands for the node.
void ReplaceNodes(Graph& graph, absl::FunctionRef<void(Node, const Graph&, std::vector<Node>&)> replace) {
  std::vector<Node> nodes;
  for (Node node : graph.nodes) {
    for (auto& [key, attribute] : node.attributes) {
      if (const auto* subgraph = std::get_if<Subgraph>(&attribute)) {
        Graph inner = **subgraph;
        ReplaceNodes(inner, replace);
        attribute = std::make_shared<const Graph>(std::move(inner));
      }
    }
    replace(std::move(node), graph, nodes);
  }
  graph.nodes = std::move(nodes);
}

// Applies the node to its first input in the shape that `reshape` gives it, and goes back to the input's own.
void AddInOtherShape(Node node, Node reshape, std::vector<Node>& nodes) {
  const std::string input = node.inputs.at(0);
  const std::string output = node.outputs.at(0);
  reshape.inputs.insert(reshape.inputs.begin(), input);
  reshape.outputs = {node.inputs[0] = output + "/reshaped"};
  node.outputs = {output + "/result"};
  nodes.insert(nodes.end(), {reshape,
                             node,
                             {"Shape", "", {input}, {output + "/shape"}},
                             {"Reshape", "", {output + "/result", output + "/shape"}, {output}}});
}

// Empty unless they are constant.
std::vector<double> ConstantValues(const std::string& name, const Graph& graph) {
  if (const auto found = std::ranges::find(graph.initializers, name, &NamedTensor::name);
      found != graph.initializers.end())
    return found->tensor.ToDoubles();
  const auto found = std::ranges::find(graph.nodes, Strings{name}, &Node::outputs);
  return found != graph.nodes.end() && found->op == "Constant" && found->attributes.contains("value")
             ? found->Get<Tensor>("value").ToDoubles()
             : std::vector<double>();
}

}  // namespace

void RespellBeforeConversion(Graph& graph, int64_t opset) {
  ReplaceNodes(graph, [&](Node node, const Graph&, std::vector<Node>& nodes) {
    if (node.Is("", "Hardmax") && opset < 13) {
      // It takes one maximum over all axes from `axis` on.
      const Node flatten{.op = "Flatten", .attributes = {{"axis", node.Int("axis", 1)}}};
      node.attributes["axis"] = int64_t{1};
      AddInOtherShape(node, flatten, nodes);
    } else if (node.Is("", "GroupNormalization") && opset < 21) {
      // It has a scale and a bias for each group, and ONNX has withdrawn it.
      const std::string shape = node.outputs.at(0) + "/groups";
      nodes.push_back(
          {"Constant", "", {}, {shape}, {{"value", Tensor::FromInts({3}, Ints{0, node.Int("num_groups"), -1})}}});
      AddInOtherShape(
          {"InstanceNormalization", "", node.inputs, node.outputs, {{"epsilon", node.Get("epsilon", 1e-5F)}}},
          {"Reshape", "", {shape}}, nodes);
    } else {
      nodes.push_back(std::move(node));
    }
  });
}

void RestoreMeaningAfterConversion(Graph& graph, int64_t opset) {
  if (opset >= 11) return;
  ReplaceNodes(graph, [&](Node node, const Graph& own, std::vector<Node>& nodes) {
    if (node.Is("", "Resize")) {
      // An output pixel lay at its index over the scale. The nearest was the one before, or in shrinking the one after.
      node.attributes["coordinate_transformation_mode"] = "asymmetric";
      node.attributes["nearest_mode"] = "floor";
      if (opset == 10 && node.Get<std::string>("mode", "nearest") == "nearest") {
        const std::vector<double> scales = ConstantValues(node.inputs.at(2), own);
        if (scales.empty() || (std::ranges::min(scales) < 1 && std::ranges::max(scales) > 1)) {
          Refuse(Unsupported(node.Label(),
                             " is of opset 10, where its rounding depends on its scales. Export the model "
                             "at opset 11 or later."));
        }
        if (std::ranges::min(scales) < 1) node.attributes["nearest_mode"] = "ceil";
      }
    }
    nodes.push_back(std::move(node));
  });
}

}  // namespace onnx_resume
