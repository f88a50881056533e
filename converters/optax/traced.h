// A transformation that is none of those we know, from the jaxpr of its update.
#pragma once

#include "converters/assemble/assembly.h"

namespace onnx_resume::optax {

// `traced` has a `name`, the `weights` by their index in the run, and the `state`: for each leaf a `name`, a `tensor`
// and perhaps the position of its `weight`. Its `graph` goes from the weights, their gradients and the state to the
// next weights and state. It may say that it `takes_nan`.
void AddTraced(const Json& traced, const Input& input, Run& run);

}  // namespace onnx_resume::optax
