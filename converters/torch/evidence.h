// What a checkpoint's counts and slots show of its training loop, where its graph cannot.
#pragma once

#include "converters/torch/checkpoint.h"
#include "onnx_ext/run/network.h"

namespace onnx_resume::torch {

// A sentence's worth of evidence that the loop has taken steps, apart from the optimizers' state; or nothing.
std::string SignOfProgress(const Checkpoint& checkpoint);

// `by_state` is what the optimizers' state shows. Nothing if that, like all else, leaves it open.
std::optional<bool> HasStepped(const Checkpoint& checkpoint, std::optional<bool> by_state);

// Whether a detach() behind one of the `idle` weights, which never had a gradient, would change another's gradient.
// Where the gradient of an earlier weight can only have come through it, that weight is merely frozen.
bool MayHideDetach(const Network& network, const std::vector<size_t>& idle, const std::vector<size_t>& trained);

}  // namespace onnx_resume::torch
