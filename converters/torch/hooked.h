// A Run on a stock PyTorch optimizer, with a hook before each step where its rule differs a little.
#pragma once

#include "base/json.h"
#include "optimizers/run.h"

namespace onnx_resume::torch {

// The class, each group's options and weights, torch's name for each slot, the clipping steps, and whether a hook is
// needed. Null if no stock optimizer will do.
Json HookedPlan(const Run& run);

// From {"group", "updates", "lr", "previous_lr"} to what the hook does: "options" to set, a factor and an addend for
// each of "slots", and a factor for the "weight". "forms" has the same two numbers from our slots to torch's, as they
// stand between steps.
Json BeforeStep(const Run& run, const Json& moment);

}  // namespace onnx_resume::torch
