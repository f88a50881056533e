#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "onnx_ext/graph/noise.h"
#include "optimizers/run.h"

namespace onnx_resume {

// The forward side of a run, which a converter builds: the model for inference, and its loss in training.
// It stays empty for a run without a forward graph.
struct Network {
  // One lookup in an embedding table.
  struct Lookup {
    Value ids;  // int64
    Value rows;
  };

  explicit Network(const std::vector<Parameter>& run_parameters, int64_t opset = kBaseOpset);

  GraphBuilder builder;
  Values parameters;  // As stored, in the Run's order.
  Value step;
  Noise noise;

  Values inputs;
  Values outputs;
  Values predictions;  // The outputs as they are in training.
  Values targets;
  Value loss;
  // The next values of parameters that the forward pass itself moves, such as running statistics.
  std::map<size_t, Value> statistics;
  std::map<size_t, std::vector<Lookup>> lookups;
  Values checks;                                 // For each of the Run's, a bool scalar that is true if it holds.
  std::map<std::string, Tensor> noise_settings;  // The seed and the switch, if they are not those of a new run.
  // What a source graph brings along.
  std::map<std::string, int64_t> other_opsets;
  std::map<std::string, std::string> metadata;
};

}  // namespace onnx_resume
