// A function that JAX has traced, and its translation.
//
// It is JSON, in which each value is a number. A graph has `inputs`, `nodes` and `outputs`, and an inner one may read
// the values around it. A node has an `op`, which is the primitive's name, `inputs`, `params`, a `place` in the source
// code, and `outputs`, each with an `id`, a `dtype` and a `shape`. An extent is a number, the name of an axis of the
// batch, or [operator, a, b]. Calls are inlined, and random keys are gone: a draw names its `stream` instead.
#pragma once

#include "converters/assemble/assembly.h"

namespace onnx_resume::jaxpr {

// Builds the network of an assembly whose run has its weights. The program has:
//   batch        For each array a `name`, a `dtype`, a `shape`, and whether it `is_target`.
//   weights      The index of each weight's tensor, as the source gave it. `parameter_of` says which parameter that is.
//   constants    The indices of the other tensors. Large ones become frozen weights.
//   training     From the weights and the batch to the loss, the `statistics` and perhaps the outputs.
//   statistics   The positions among `weights` of those that it moves.
//   serving      From the same to the `outputs`, which are names.
//   gradients    Whose choice holds where a function has a corner: "jax", "tensorflow" or "torch".
void BuildNetwork(const Json& program, const std::vector<NamedTensor>& tensors,
                  absl::FunctionRef<size_t(size_t tensor)> parameter_of, Assembly& assembly);

// A graph of fixed shapes, as a function in ONNX's text syntax.
std::string FunctionOf(const Json& graph, const std::vector<NamedTensor>& tensors, const std::vector<ValueInfo>& inputs,
                       const Strings& outputs);

// A graph from a count to a number, as the terms of a "formula" schedule.
std::string ScheduleTerms(const Json& graph);

// Those that have a translation.
Strings Primitives();

}  // namespace onnx_resume::jaxpr
