// Builds a Network from a source graph, once for inference and once for training.
#pragma once

#include <functional>

#include "converters/graph/binding.h"
#include "onnx_ext/run/network.h"

namespace onnx_resume {

// What an exporter leaves out of a BatchNormalization node, or gets wrong.
struct BatchNormUse {
  bool trains = false;
  bool unbiased = false;               // The running variance takes the unbiased one of the batch.
  double momentum = 0;                 // The share of the old value.
  std::optional<size_t> counter = {};  // A parameter that counts the batches.
  bool cumulative = false;             // Every batch has the same share, by that counter.
};

inline BatchNormUse BatchNormAsWritten(const Node& node, size_t /*running_mean*/ = 0, int64_t /*rank*/ = 0) {
  return {.trains = node.Int("training_mode") != 0, .momentum = node.Get("momentum", 0.9F)};
}

// Parameters are given by their index.
struct ForwardHooks {
  std::function<BatchNormUse(const Node& node, size_t running_mean, int64_t rank)> batch_norm = BatchNormAsWritten;
  // The row of an embedding table that gets no gradient from lookups.
  std::function<std::optional<int64_t>(size_t table)> padding_row = {};
  // An output that is only the loss. It is not served, and the inputs that only it reads are targets.
  std::string hidden_output = {};
  // Whether the source refuses a negative id for this table.
  std::function<bool(size_t table)> is_embedding = {};
};

struct Forward {
  std::unique_ptr<Network> network;  // Without a loss.
  Strings output_names;
  Values outputs;  // In training.
  bool has_dropout = false;
};

// The run's parameters begin with the weights of the binding. Large initializers that are not bound are added.
Forward BuildForward(const SourceGraph& source, Binding binding, const ForwardHooks& hooks, Run& run);

}  // namespace onnx_resume
