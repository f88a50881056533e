// What a checkpoint's counts and slots show of its training loop, where its graph cannot.
#pragma once

#include <set>

#include "converters/torch/checkpoint.h"
#include "onnx_ext/run/network.h"

namespace onnx_resume::torch {

// A sentence's worth of evidence that the loop has taken steps, apart from the optimizers' state; or nothing.
std::string SignOfProgress(const Checkpoint& checkpoint);

// `by_state` is what the optimizers' state shows. Nothing if that, like all else, leaves it open.
std::optional<bool> HasStepped(const Checkpoint& checkpoint, std::optional<bool> by_state);

// A batch normalization counts the batches that it sees in training mode.
class NormModes {
 public:
  NormModes() = default;
  // If the loop `may_accumulate`, a layer may have seen several batches for each of the `updates`.
  NormModes(std::optional<bool> has_stepped, int64_t updates, bool may_accumulate)
      : has_stepped_(has_stepped), updates_(updates), may_accumulate_(may_accumulate) {}

  bool SeemsToTrain(const std::string& running_mean, std::optional<int64_t> seen, Run& run);
  // About the layers whose counts have not settled it.
  void Ask(bool is_new_run, Run& run) const;

 private:
  std::optional<bool> has_stepped_;
  int64_t updates_ = 0;
  bool may_accumulate_ = false;
  std::set<std::string> lagging_;
  std::set<std::string> doubtful_;
};

// Whether a detach() behind one of the `idle` weights, which never had a gradient, would change another's gradient.
// Where the gradient of an earlier weight can only have come through it, that weight is merely frozen.
bool MayHideDetach(const Network& network, const std::vector<size_t>& idle, const std::vector<size_t>& trained);

}  // namespace onnx_resume::torch
