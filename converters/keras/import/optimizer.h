// A Run's optimizer for Keras 3: one of its own where that is exact, and otherwise ours.
#pragma once

#include "converters/keras/optimizer/groups.h"

namespace onnx_resume::keras {

struct WrittenOptimizer {
  Json config;
  // In the order of optimizer.variables, each with the name of the run's state that it is, or "".
  std::vector<NamedTensor> variables = {};
  // Those of optimizers inside it again, by their paths in model.weights.h5.
  std::vector<NamedTensor> inner_variables = {};
};

Dialect SourceDialect(const Run& run);

// As Keras makes it: "SimpleRNN" is simple_rnn, and "PReLU" is p_re_lu.
std::string SnakeCase(std::string_view name);

// `weights` are the model's trainable ones, in its order. An empty `backend` is both the source's and TensorFlow.
WrittenOptimizer OptimizerFor(const Run& run, std::vector<TrainedWeight> weights, const std::string& backend,
                              bool may_be_stock);

// The run of a checkpoint whose optimizer is ours. `trained` are the positions of the model's trainable weights.
bool IsOwnOptimizer(const Json& config);
void RestoreOwnOptimizer(const Json& config, const std::vector<Tensor>& variables, const std::vector<size_t>& trained,
                         Run& run);

}  // namespace onnx_resume::keras
