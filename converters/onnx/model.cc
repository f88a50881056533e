#include "converters/onnx/model.h"

#include <set>

#include "converters/assemble/inference_graph.h"
#include "onnx_ext/proto/model_file.h"

namespace onnx_resume {
namespace {

enum class Role : uint8_t { kOperand, kWeight, kSetting };

Role RoleOf(const Node& node, size_t input) {
  static const std::set<std::string> layers = {"MatMul", "Gemm", "Conv", "ConvTranspose",
                                               "RNN",    "GRU",  "LSTM", "PRelu"};
  static const std::set<std::string> with_settings = {"Resize",          "Clip",  "Pow", "Dropout", "Pad",
                                                      "RotaryEmbedding", "OneHot"};
  if (node.op == "Range" || (with_settings.contains(node.op) && input > 0)) return Role::kSetting;
  const bool recurrent_state = input > 3 && input < 7;
  if (layers.contains(node.op) && recurrent_state) return Role::kSetting;
  return layers.contains(node.op) && input > 0 ? Role::kWeight : Role::kOperand;
}

bool IsNoMask(const Tensor& tensor) {
  // Masks hold infinity, or the lowest float.
  constexpr int64_t kLargestMask = int64_t{1} << 24;
  bool finite = true;
  if (tensor.count() > kLargestMask) return finite;
  tensor.ForEachPart([&](const Tensor& part) {
    finite = finite && std::ranges::all_of(part.ToDoubles(), [](double value) { return std::abs(value) < 1e30; });
  });
  return finite;
}

bool LooksTrainable(const NamedTensor& initializer, Role role, bool from_torch) {
  const auto& [name, tensor] = initializer;
  if (!IsFloat(tensor.dtype()) || tensor.count() == 0 || role == Role::kSetting) return false;
  if (role == Role::kWeight) return true;
  if (!from_torch) return !tensor.shape().empty() && IsNoMask(tensor);
  // The TorchScript exporter names what it computes from parameters "onnx::".
  return (!IsGeneratedName(name) || name.starts_with("onnx::")) && !name.ends_with("inv_freq") && IsNoMask(tensor);
}

// The initializers that are not constants, by their names and uses, or that `train` names.
std::vector<NamedWeight> WeightsOfGraph(const SourceGraph& source, Globs& train) {
  const Graph& graph = source.model.graph;
  std::map<std::string, Role> roles;
  for (const Node& node : graph.nodes) {
    for (size_t i = 0; i < node.inputs.size(); ++i)
      roles[node.inputs[i]] = std::max(roles[node.inputs[i]], RoleOf(node, i));
  }
  std::vector<NamedWeight> weights;
  std::map<Signature, size_t> named_matrices;
  for (const bool generated : {false, true}) {
    for (const NamedTensor& initializer : graph.initializers) {
      const auto& [name, tensor] = initializer;
      if (IsGeneratedName(name) != generated) continue;
      if (!(IsFloat(tensor.dtype()) && train.MatchAny({name})) &&
          !LooksTrainable(initializer, roles[name], source.from_torch()))
        continue;
      // The transposed copy of a tied matrix is left for the binding to find.
      if (const Signature signature = tensor.shape().size() == 2 ? SignatureOf(tensor) : Signature{0, 0, true};
          !signature.uniform) {
        const auto same = named_matrices.find(signature);
        if (same != named_matrices.end() && SameValues(weights[same->second].value.Transposed({1, 0}), tensor))
          continue;
        named_matrices[signature] = weights.size();
      }
      weights.push_back({{name}, tensor});
    }
  }
  return weights;
}

}  // namespace

bool IsOnnxModel(const Input& input) { return LooksLikeOnnx(input.bytes.view()) && input.path.extension() != ".pb"; }

Reader OpenOnnxModel(const Input& input, const ExportOptions& options) {
  return [graph = ReadSourceGraph(input.path, options.fresh_optimizer)](Assembly& assembly) mutable {
    Globs train("--train", assembly.options.train);
    assembly.TakeWeights(WeightsOfGraph(graph, train));
    train.RequireAllUsed();
    if (assembly.weights.empty())
      Refuse(Invalid("the model has no initializer that looks like a weight. Name those to train with --train GLOB."));
    assembly.run.source = {.framework = "onnx", .written_by = graph.model.producer};
    assembly.graph = std::make_unique<SourceGraph>(std::move(graph));
    assembly.repairs = RepairsOfInferenceGraph(assembly);
    assembly.lacks_optimizer =
        "this is a model without an optimizer. To start a run on it, add --optimizer NAME and --loss NAME.";
    assembly.options.fresh_optimizer = true;
  };
}

}  // namespace onnx_resume
