// Optax's state, whose fields mirror the parameters, to and from a Run.
#pragma once

#include "base/json.h"
#include "onnx_ext/model.h"
#include "optimizers/run.h"

namespace onnx_resume::optax {

// `fields` has, for names such as "mu", a tensor for each weight. `chain` is the recipe, as `convert` writes one.
Run RunOfState(const Json& chain, const std::vector<NamedTensor>& weights,
               std::map<std::string, std::vector<Tensor>> fields, int64_t count, const Strings& no_decay);

// The chain of stock transformations that continues the run, and the slot and sign of each of its fields.
// A link with "raw_epsilon" needs its eps divided by sqrt(1 - b2^t) in each step. Null if there is no such chain.
Json StockPlan(const Run& run);

}  // namespace onnx_resume::optax
