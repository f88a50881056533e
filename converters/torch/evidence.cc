#include "converters/torch/evidence.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>

#include "converters/torch/optimizer/schedulers.h"

namespace onnx_resume::torch {

std::string SignOfProgress(const Checkpoint& checkpoint) {
  // A loop may count from 1, and a GradScaler skips its first steps.
  const int64_t most_at_first = checkpoint.scaler.is_null() ? 1 : 32;
  if (checkpoint.batches > most_at_first) return absl::StrCat("step ", checkpoint.batches.value_or(0));
  if (checkpoint.epoch > 1) return absl::StrCat("epoch ", checkpoint.epoch.value_or(0));
  for (const StoredOptimizer& optimizer : checkpoint.optimizers) {
    for (const Json& scheduler : optimizer.schedulers) {
      if (PositionOf(scheduler) > most_at_first) return absl::StrCat("the scheduler's step ", PositionOf(scheduler));
    }
  }
  return "";
}

std::optional<bool> HasStepped(const Checkpoint& checkpoint, std::optional<bool> by_state) {
  if (by_state) return by_state;
  if (!SignOfProgress(checkpoint).empty()) return true;
  return checkpoint.is_known_new || checkpoint.batches == 0 ? std::optional(false) : std::nullopt;
}

bool MayHideDetach(const Network& network, const std::vector<size_t>& idle, const std::vector<size_t>& trained) {
  const GraphBuilder& builder = network.builder;
  absl::flat_hash_set<int> trained_ids;
  absl::flat_hash_set<int> of_idle;
  absl::flat_hash_set<int> of_data;
  for (const size_t index : trained) trained_ids.insert(network.parameters[index].id());
  for (const size_t index : idle) of_idle.insert(network.parameters[index].id());
  for (const Value input : network.inputs) of_data.insert(input.id());

  // No gradient passes through a shape.
  Values shapes;
  std::vector<int> uses;
  for (const int index : builder.Ancestors({network.loss})) {
    const BuiltNode& node = builder.node(index);
    const auto reads = [&](const absl::flat_hash_set<int>& ids) {
      return std::ranges::any_of(node.in, [&](Value input) { return input && ids.contains(input.id()); });
    };
    if (node.op == "Shape" || node.op == "Size") shapes.push_back(node.out[0]);
    if (reads(of_data) && reads(of_idle)) uses.push_back(index);
    if (auto* kind = reads(of_data) ? &of_data : reads(of_idle) ? &of_idle : nullptr) {
      for (const Value output : node.out) kind->insert(output.id());
    }
  }
  const auto trained_behind = [&](const Values& roots, const Values& cuts) {
    absl::flat_hash_set<int> found;
    for (const Value leaf : builder.LeavesOf(roots, cuts)) {
      if (trained_ids.contains(leaf.id())) found.insert(leaf.id());
    }
    return found;
  };
  return std::ranges::any_of(uses, [&](int index) {
    Values cuts = builder.node(index).out;
    const absl::flat_hash_set<int> before = trained_behind(cuts, shapes);
    cuts.insert(cuts.end(), shapes.begin(), shapes.end());
    const absl::flat_hash_set<int> reached = trained_behind({network.loss}, cuts);
    return !before.empty() && std::ranges::all_of(before, [&](int id) { return reached.contains(id); });
  });
}

}  // namespace onnx_resume::torch
