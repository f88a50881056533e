#include "converters/graph/module_names.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "onnx_ext/proto/onnx_tools.h"

namespace onnx_resume {
namespace {

// Nothing if the node does not say, and empty for the model itself.
std::optional<std::string> ModuleOf(const Node& node) {
  // torch.export lists the modules around a node, and then the node: ['', 'encoder', 'encoder.0', 'linear'].
  const Strings listed = absl::StrSplit(MetadataOf(node, "pkg.torch.onnx.name_scopes"), '\'');
  if (listed.size() >= 5) return listed[listed.size() - 4];
  // TorchScript names it /encoder/encoder.0/MatMul, where an item of a list repeats the list's name.
  if (!node.name.starts_with('/')) return std::nullopt;
  Strings scopes = absl::StrSplit(node.name.substr(1), '/');
  scopes.pop_back();
  Strings path;
  for (const std::string& scope : scopes) {
    if (!path.empty() && scope.starts_with(path.back() + ".")) path.pop_back();
    path.push_back(scope);
  }
  return absl::StrJoin(path, ".");
}

}  // namespace

std::map<std::string, std::string> OriginalNames(const SourceGraph& source) {
  std::map<std::string, std::string> names;
  if (!source.from_torch()) return names;
  for (const NamedTensor& initializer : source.model.graph.initializers) {
    if (IsGeneratedName(initializer.name)) names[initializer.name];
  }
  for (const Node& node : source.model.graph.nodes) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const auto renamed = names.find(node.inputs[i]);
      if (renamed == names.end() || !renamed->second.empty()) continue;
      const bool is_recurrent = node.op == "LSTM" || node.op == "GRU" || node.op == "RNN";
      const bool is_bias = is_recurrent ? i == 3 : i == 2 || node.op == "Add";
      if (const std::optional<std::string> module = ModuleOf(node))
        renamed->second = absl::StrCat(*module, module->empty() ? "" : ".", is_bias ? "bias" : "weight");
    }
  }
  return names;
}

}  // namespace onnx_resume
