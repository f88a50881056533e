#include "converters/graph/source_graph.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cfloat>
#include <set>

#include "base/refusal.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/trained.h"

namespace onnx_resume {
namespace {

// Before opset 14 only the extra outputs show training mode, and ONNX's converter rejects them.
std::set<std::string> TakeOldTrainingOutputs(Model& model) {
  std::set<std::string> training;
  for (Node& node : model.graph.nodes) {
    if (!node.Is("", "BatchNormalization") || node.outputs.size() < 2 || model.opsets[""] >= 14) continue;
    node.outputs.resize(1);
    training.insert(node.outputs[0]);
  }
  return training;
}

// tf2onnx leaves this operator of TensorFlow's GELU in the graph, although ONNX has none of the name.
void ExpandErfc(Graph& graph) {
  std::vector<Node> nodes;
  for (const Node& node : graph.nodes) {
    if (!node.Is("", "Erfc")) {
      nodes.push_back(node);
      continue;
    }
    const std::string one = node.outputs.at(0) + "/one", erf = node.outputs[0] + "/erf";
    nodes.push_back({"Constant", "", {}, {one}, {{"value", Tensor::Scalar(DType::kFloat32, 1)}}});
    nodes.push_back({"Erf", "", node.inputs, {erf}});
    nodes.push_back({"Sub", "", {one, erf}, node.outputs});
  }
  graph.nodes = std::move(nodes);
}

// The TorchScript exporter keeps one of several equal parameters, and an Identity for each other.
void SeparateEqualParameters(Model& model) {
  const std::vector<NamedTensor> kept = model.graph.initializers;
  std::map<std::string, const Tensor*> by_name;
  for (const auto& [name, tensor] : kept) by_name[name] = &tensor;
  std::erase_if(model.graph.nodes, [&](const Node& node) {
    if (!node.Is("", "Identity") || !by_name.contains(node.inputs.at(0))) return false;
    const std::string& name = node.outputs.at(0);
    if (std::ranges::count(model.graph.outputs, name, &ValueInfo::name) > 0) return false;
    if (IsGeneratedName(name) && !(name.starts_with("onnx::") && node.name.starts_with("Identity_"))) return false;
    model.graph.initializers.push_back({name, *by_name[node.inputs[0]]});
    return true;
  });
}

bool IsOtherFloat(DType dtype) { return IsFloat(dtype) && dtype != DType::kFloat32; }

// The lowest float64, which masks are made of, must stay finite.
Tensor Narrowed(const Tensor& tensor) {
  std::vector<double> values = tensor.ToDoubles();
  for (double& value : values) value = std::isfinite(value) ? std::clamp<double>(value, -FLT_MAX, FLT_MAX) : value;
  return Tensor::FromDoubles(DType::kFloat32, tensor.shape(), values);
}

void ComputeInFloat32(Graph& graph, bool nested) {
  for (auto* infos : {&graph.inputs, &graph.outputs, &graph.value_info}) {
    for (ValueInfo& info : *infos) info.type.dtype = IsOtherFloat(info.type.dtype) ? DType::kFloat32 : info.type.dtype;
  }
  for (auto& [name, tensor] : graph.initializers) {
    if (nested && IsOtherFloat(tensor.dtype())) tensor = Narrowed(tensor);
  }
  for (Node& node : graph.nodes) {
    for (auto& [key, attribute] : node.attributes) {
      if (const auto* tensor = std::get_if<Tensor>(&attribute); tensor && IsOtherFloat(tensor->dtype())) {
        attribute = Narrowed(*tensor);
      } else if (const auto* subgraph = std::get_if<Subgraph>(&attribute)) {
        Graph inner = **subgraph;
        ComputeInFloat32(inner, /*nested=*/true);
        attribute = std::make_shared<const Graph>(std::move(inner));
      } else if ((key == "to" || key == "dtype") && IsOtherFloat(DTypeFromOnnx(node.Int(key)))) {
        attribute = static_cast<int64_t>(DType::kFloat32);
      }
    }
  }
}

bool HasTrainingNode(const Graph& graph) {
  std::set<std::string> switched_on;
  const auto note = [&](const std::string& name, const Tensor& value) {
    if (value.dtype() == DType::kBool && value.count() == 1 && value.Item() != 0) switched_on.insert(name);
  };
  for (const auto& [name, tensor] : graph.initializers) note(name, tensor);
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    if (node.op == "Constant") note(node.outputs.at(0), node.Get<Tensor>("value"));
    return node.Int("training_mode") != 0 ||
           (node.op == "Dropout" && node.inputs.size() > 2 && switched_on.contains(node.inputs[2]));
  });
}

}  // namespace

SourceGraph SourceGraphOf(Model model, bool drops_training) {
  if (model.producer == kCaptureProducer) return {.model = std::move(model), .in_training_mode = true};
  // The inference model of a run of ours has lost its dropout, and its batch normalization does not train.
  const bool is_foreign = !model.metadata.contains(kManifestKey);
  if (!model.training.empty() && !(drops_training && is_foreign)) {
    Refuse(Invalid(
        "it is a run already. Give it to `train` or `lower`; or add --learning-rate or --schedule to change those",
        is_foreign ? ", or --fresh-optimizer to start a new run on its model." : "."));
  }
  model.training.clear();
  std::erase_if(model.metadata, [](const auto& entry) { return WasTrained({entry}); });
  for (const Node& node : model.graph.nodes) {
    if (node.domain == kTrainingDomain) Refuse(Invalid("it has training operators already. Give it to `lower`."));
    if (node.op.find("QuantizeLinear") != std::string::npos || node.op.starts_with("QLinear") ||
        node.op.ends_with("Integer")) {
      Refuse(Unsupported(node.Label(),
                         " rounds to integers, which stops gradients. Give the model as it was before quantization."));
    }
  }
  ExpandErfc(model.graph);
  const std::set<std::string> training = TakeOldTrainingOutputs(model);
  if (model.producer == "pytorch") SeparateEqualParameters(model);
  SourceGraph source{Normalize(model)};
  Graph& graph = source.model.graph;
  for (Node& node : graph.nodes) {
    if (node.op != "BatchNormalization" || !training.contains(node.outputs.at(0))) continue;
    node.attributes["training_mode"] = 1;
    node.outputs.resize(3);
  }
  const auto initializers = InitializersOf(source.model);
  std::erase_if(graph.inputs, [&](const ValueInfo& input) { return initializers.contains(input.name); });
  source.in_training_mode = HasTrainingNode(graph);
  source.was_float32 = std::ranges::none_of(graph.initializers,
                                            [](const NamedTensor& each) { return IsOtherFloat(each.tensor.dtype()); });
  ComputeInFloat32(graph, /*nested=*/false);
  return source;
}

SourceGraph ReadSourceGraph(const std::filesystem::path& path, bool drops_training) {
  Model model = ReadModel(path);
  return At(path.string(), [&] { return SourceGraphOf(std::move(model), drops_training); });
}

bool IsGeneratedName(std::string_view name) {
  if (name.find_first_of("/:") != std::string_view::npos || std::ranges::all_of(name, absl::ascii_isdigit)) return true;
  const size_t last = name.find_last_not_of("0123456789");
  const bool numbered = last + 1 < name.size() && name[last] == '_';
  return name.find('.') == std::string_view::npos &&
         (numbered || name.starts_with("scalar_tensor") || name.starts_with("lifted_tensor"));
}

}  // namespace onnx_resume
