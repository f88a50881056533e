#include "onnx_ext/lower/inference_model.h"

#include <absl/strings/str_cat.h>

#include "base/refusal.h"

namespace onnx_resume {
namespace {

struct Mentions {
  std::set<std::string> values;
  std::set<std::string> domains = {""};
};

void PlainNodes(std::vector<Node>& nodes, Mentions& mentions) {
  for (Node& node : nodes) {
    if (IsGradientMarker(node)) node = {"Identity", "", {node.inputs.at(0)}, node.outputs};
    mentions.values.insert(node.inputs.begin(), node.inputs.end());
    mentions.domains.insert(node.domain);
    for (auto& [key, attribute] : node.attributes) {
      const auto* subgraph = std::get_if<Subgraph>(&attribute);
      if (!subgraph) continue;
      Graph inner = **subgraph;
      PlainNodes(inner.nodes, mentions);
      for (const ValueInfo& output : inner.outputs) mentions.values.insert(output.name);
      attribute = std::make_shared<const Graph>(std::move(inner));
    }
  }
}

}  // namespace

Model InferenceModel(Model run, int64_t step) {
  if (run.graph.outputs.empty())
    Refuse(Invalid("the run has no forward graph, so there is no model to write. Export it with its graph."));
  run.training.clear();
  std::erase_if(run.functions, [](const Function& function) { return function.signature.domain == kOwnDomain; });
  Mentions mentions;
  PlainNodes(run.graph.nodes, mentions);
  for (Function& function : run.functions) PlainNodes(function.nodes, mentions);
  for (const auto* infos : {&run.graph.inputs, &run.graph.outputs}) {
    for (const ValueInfo& info : *infos) mentions.values.insert(info.name);
  }
  std::erase_if(run.graph.initializers,
                [&](const NamedTensor& tensor) { return !mentions.values.contains(tensor.name); });
  std::erase_if(run.opsets, [&](const auto& opset) { return !mentions.domains.contains(opset.first); });
  std::erase_if(run.metadata, [](const auto& entry) { return entry.first.starts_with("onnx_resume."); });
  run.metadata[kInferenceKey] = absl::StrCat(step);
  run.producer = kOwnProducer;
  return run;
}

}  // namespace onnx_resume
