// Optax's state, whose fields mirror the parameters, to and from a Run.
#pragma once

#include "base/json.h"
#include "onnx_ext/model.h"
#include "optimizers/run.h"

namespace onnx_resume::optax {

// Transformations that we know, and their state for some of a run's weights.
struct Chain {
  Json recipe;  // As `convert` writes one.
  std::vector<size_t> weights;
  int64_t count;
  std::map<std::string, std::vector<Tensor>> fields = {};  // For names such as "mu", a tensor for each weight.
  Strings no_decay = {};                                   // Globs.
  std::set<size_t> undecayed = {};
  std::optional<Spec> schedule = {};  // In place of the recipe's learning rate.
};

// As one more optimizer.
void AddChain(const Chain& chain, Run& run);

// The chain of stock transformations that continues the run, and the slot and sign of each of its fields.
// A link with "raw_epsilon" needs its eps divided by sqrt(1 - b2^t) in each step. Null if there is no such chain.
Json StockPlan(const Run& run);

}  // namespace onnx_resume::optax
