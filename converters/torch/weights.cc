#include "converters/torch/weights.h"

#include <algorithm>
#include <set>

#include "base/refusal.h"

namespace onnx_resume::torch {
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

bool SumsGradients(std::string_view slot) { return slot == "m" || slot == "v" || slot == "momentum"; }

bool IsZero(std::string_view bytes) { return bytes.find_first_not_of('\0') == std::string_view::npos; }

bool IsZeroRow(const Tensor& table, int64_t row) {
  return std::ranges::all_of(table.Rows(row, row + 1).ToDoubles(), [](double value) { return value == 0; });
}

// The first two of them.
Ints RowsOfZeroBytes(const Tensor& table) {
  const size_t width = table.byte_size() / table.shape()[0];
  Ints rows;
  size_t done = 0;
  bool zero = true;
  table.ForEachChunk([&](std::string_view chunk) {
    while (!chunk.empty() && rows.size() < 2) {
      const std::string_view part = chunk.substr(0, width - done % width);
      chunk.remove_prefix(part.size());
      zero = zero && IsZero(part);
      if ((done += part.size()) % width == 0 && std::exchange(zero, true))
        rows.push_back(static_cast<int64_t>(done / width) - 1);
    }
  });
  return rows;
}

}  // namespace

bool IsRunningStatistic(const NamedWeight& weight) {
  return weight.names[0].ends_with("running_mean") || weight.names[0].ends_with("running_var");
}

bool MayBeParameter(const NamedWeight& weight) { return IsFloat(weight.value.dtype()) && !IsRunningStatistic(weight); }

void TieEqualCopies(Checkpoint& checkpoint) {
  std::vector<NamedWeight>& weights = checkpoint.weights;
  int64_t numbered = 0;
  for (const StoredOptimizer& optimizer : checkpoint.optimizers) {
    for (const Json& group : optimizer.groups) numbered += std::ssize(group["params"]);
  }
  // Clones of a layer are equal too, but only until the first step.
  const bool stepped =
      std::ranges::any_of(checkpoint.optimizers, [](const StoredOptimizer& each) { return !each.state.empty(); }) ||
      checkpoint.batches > 0;
  if (!stepped || numbered >= std::ranges::count_if(weights, MayBeParameter)) return;
  // Most weights differ in their first bytes, and need not be read.
  std::map<std::pair<Shape, std::string>, int> alike;
  const auto likeness = [](const Tensor& value) { return std::pair(value.shape(), value.Glimpse()); };
  for (const NamedWeight& weight : weights) ++alike[likeness(weight.value)];
  std::map<std::tuple<Shape, DType, uint64_t>, size_t> first_with;
  std::vector<NamedWeight> tied;
  for (const NamedWeight& weight : weights) {
    const Tensor& value = weight.value;
    const bool comparable = MayBeParameter(weight) && alike[likeness(value)] > 1 && !SignatureOf(value).uniform;
    const size_t first =
        comparable ? first_with.try_emplace({value.shape(), value.dtype(), value.Checksum()}, tied.size()).first->second
                   : tied.size();
    if (first == tied.size()) tied.push_back({{}, value});
    tied[first].names.insert(tied[first].names.end(), weight.names.begin(), weight.names.end());
  }
  // So many are a copy of a whole network, such as a target network just after it was refreshed.
  if (tied.size() == weights.size() || 3 * (weights.size() - tied.size()) > weights.size()) return;
  for (const NamedWeight& weight : tied) {
    if (weight.names.size() > 1)
      checkpoint.evidence.push_back(SomeOf(weight.names) + " are equal, and so one tied weight.");
  }
  weights = std::move(tied);
}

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
        const auto twin = named_matrices.find(signature);
        if (twin != named_matrices.end() && SameValues(weights[twin->second].value.Transposed({1, 0}), tensor))
          continue;
        named_matrices[signature] = weights.size();
      }
      weights.push_back({{name}, tensor});
    }
  }
  return weights;
}

void FillInputs(SourceGraph& source, const std::vector<NamedWeight>& weights) {
  Graph& graph = source.model.graph;
  Strings names;
  for (const ValueInfo& input : graph.inputs) names.push_back(input.name);
  const auto matches = MatchNames(names, weights, [](size_t, size_t) { return false; });
  std::vector<ValueInfo> data;
  for (size_t i = 0; i < names.size(); ++i) {
    const std::optional<size_t> weight = matches[i];
    if (weight && graph.inputs[i].type.shape == weights[*weight].value.shape()) {
      graph.initializers.push_back({names[i], weights[*weight].value});
    } else {
      data.push_back(graph.inputs[i]);
    }
  }
  graph.inputs = std::move(data);
}

bool EachRowHasHadGradients(const Parameter& table) {
  return table.value.count() > 0 && std::ranges::any_of(table.slots, [&](const auto& slot) {
           return SumsGradients(slot.first) && slot.second.shape() == table.value.shape() &&
                  RowsOfZeroBytes(slot.second).empty();
         });
}

std::optional<int64_t> FindPaddingRow(const Parameter& table, std::optional<int64_t> suggested) {
  const Shape& shape = table.value.shape();
  bool has_history = false;
  const auto untouched = [&](int64_t row) {
    return std::ranges::all_of(table.slots, [&](const auto& slot) {
      const bool sums_gradients = slot.second.shape() == shape && SumsGradients(slot.first);
      has_history |= sums_gradients;
      return !sums_gradients || IsZeroRow(slot.second, row);
    });
  };
  if (table.value.count() == 0) return std::nullopt;
  if (suggested && *suggested >= 0 && *suggested < shape[0] && untouched(*suggested) && has_history) return suggested;
  const Ints rows = RowsOfZeroBytes(table.value);
  return rows.size() == 1 && shape[0] > 1 && untouched(rows[0]) ? std::optional(rows[0]) : std::nullopt;
}

}  // namespace onnx_resume::torch
