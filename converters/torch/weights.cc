#include "converters/torch/weights.h"

#include <algorithm>

#include "converters/config/options.h"

namespace onnx_resume::torch {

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

}  // namespace onnx_resume::torch
