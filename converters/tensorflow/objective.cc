// Finds the loss and the model's outputs, which a TensorFlow 1 graph does not mark.
#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include <algorithm>

#include "converters/tensorflow/session.h"

namespace onnx_resume::tf1 {
namespace {

constexpr const char* kSeveralLosses =
    "its gradients are not those of one loss, as with several towers, several losses or a penalty on a gradient.";

std::string ScopeOf(const std::string& name) { return name.substr(0, name.rfind('/') + 1); }

// tf.gradients starts from ones, in gradients/Fill or gradients/grad_ys_0.
bool IsSeed(const TfNode& node, const TfGraph& graph) {
  const std::string scope = ScopeOf(node.name);
  const std::string_view own = std::string_view(node.name).substr(scope.size());
  if (scope.empty() || !scope.substr(ScopeOf(scope.substr(0, scope.size() - 1)).size()).starts_with("gradients"))
    return false;
  if (!node.IsAny({"Fill", "Const"}) || (!own.starts_with("Fill") && !own.starts_with("grad_ys_"))) return false;
  const auto ones = (node.op == "Fill" ? graph[node.Input(1)] : node).Get<Tensor>("value");
  if (ones.dtype() == DType::kUnknown || ones.count() != 1 || ones.Item() != 1)
    Refuse(Unsupported("its gradients start from grad_ys, and not from a loss."));
  return true;
}

// Whatever reads the seed is in gradients/<name>_grad/, for the node that gives the loss. A sum passes the seed on
// with no node of its own, and then the readers name its terms.
int LossOfSeed(int seed, const std::vector<int>& backward, const TfGraph& graph) {
  const std::string scope = ScopeOf(graph[seed].name);
  std::set<int> terms;
  for (const int index : backward) {
    const TfNode& reader = graph[index];
    if (std::ranges::count(reader.in, seed, &Port::node) == 0) continue;
    const size_t end = reader.name.rfind("_grad/");
    const bool is_named = reader.name.starts_with(scope) && end != std::string::npos && end > scope.size();
    const std::optional<int> term =
        is_named ? graph.Find(reader.name.substr(scope.size(), end - scope.size())) : std::nullopt;
    if (!term) Refuse(Unsupported("nothing shows which node is its loss."));
    terms.insert(*term);
  }
  // A node comes after its inputs.
  std::vector<std::set<int>> reached(seed);
  for (int index = 0; index < seed && !terms.empty(); ++index) {
    const TfNode& node = graph[index];
    if (terms.contains(index)) reached[index].insert(index);
    for (const Port input : node.IsAny({"Add", "AddV2", "AddN", "Sub", "Identity"}) ? node.in : std::vector<Port>()) {
      if (input.node < index) reached[index].insert(reached[input.node].begin(), reached[input.node].end());
    }
    if (reached[index] == terms) return index;
  }
  Refuse(Unsupported("nothing shows which node is its loss."));
}

// What a value depends on, apart from shapes.
struct Origin {
  std::set<int> placeholders;
  bool has_weights = false;
  bool is_scored = false;  // It comes after the first comparison with labels.
};

bool IsLayer(const TfNode& node) {
  return absl::StrContains(node.op, "MatMul") || absl::StrContains(node.op, "Conv") || node.op == "BiasAdd" ||
         node.op.starts_with("FusedBatchNorm");
}

// Without what a hand-written cross-entropy does before it meets the labels.
Port BeforeLoss(Port port, const TfGraph& graph) {
  bool is_under_log = false;
  while (!graph[port].in.empty() && graph[port].in[0].node < port.node) {
    const TfNode& node = graph[port];
    const bool is_guard = is_under_log && node.IsAny({"Maximum", "Minimum", "ClipByValue", "Add", "AddV2"});
    if (!is_guard && !node.IsAny({"Log", "Reshape", "Identity"})) break;
    if (node.op == "Reshape" && graph[node.Input(1)].op != "ConcatV2") break;
    is_under_log |= node.op == "Log";
    port = node.in[0];
  }
  return port;
}

}  // namespace

Port LossOf(const Session& session) {
  const TfGraph& graph = session.graph;
  std::vector<int> roots;
  for (const Port gradient : session.gradients) roots.push_back(gradient.node);
  const std::vector<int> backward = graph.Ancestors(roots);
  std::set<int> seeds;
  for (const int index : backward) {
    if (!IsSeed(graph[index], graph)) continue;
    seeds.insert(index);
    for (const Port input : graph[index].in) seeds.erase(input.node);
  }
  std::set<int> losses;
  for (const int seed : seeds) losses.insert(LossOfSeed(seed, backward, graph));
  // Each train op may have its own call of tf.gradients.
  if (losses.size() != 1 || seeds.size() > session.train_ops.size()) Refuse(Unsupported(kSeveralLosses));
  return {*losses.begin()};
}

std::vector<Port> PredictionsBefore(Port loss, const std::set<int>& data, const TfGraph& graph) {
  const std::vector<int> forward = graph.Ancestors({loss.node});
  std::vector<int> layers;
  std::ranges::copy_if(forward, std::back_inserter(layers), [&](int index) { return IsLayer(graph[index]); });
  const std::vector<int> before_layers = graph.Ancestors(layers);
  const std::set<int> in_model(before_layers.begin(), before_layers.end());
  std::map<int, Origin> origins;
  std::map<std::set<int>, Port> by_labels;
  std::vector<Port> predictions;
  for (const int index : forward) {
    const TfNode& node = graph[index];
    Origin origin{.placeholders = {}, .has_weights = node.IsVariable()};
    if (data.contains(index)) origin.placeholders.insert(index);
    std::optional<Port> predicted;
    std::set<int> labels;
    for (const Port input :
         node.IsAny({"Shape", "Size", "Rank", "ZerosLike", "OnesLike"}) ? std::vector<Port>() : node.in) {
      const Origin& own = origins[input.node];
      origin.placeholders.insert(own.placeholders.begin(), own.placeholders.end());
      origin.has_weights |= own.has_weights;
      origin.is_scored |= own.is_scored;
      if (own.has_weights && !own.placeholders.empty()) predicted = input;
      if (!own.has_weights) labels.insert(own.placeholders.begin(), own.placeholders.end());
    }
    if (predicted && !labels.empty() && !origin.is_scored && !in_model.contains(index)) {
      origin.is_scored = true;
      if (by_labels.emplace(labels, *predicted).second) predictions.push_back(BeforeLoss(*predicted, graph));
    }
    origins[index] = std::move(origin);
  }
  return predictions.empty() ? std::vector{loss} : predictions;
}

}  // namespace onnx_resume::tf1
