// Matches a run to a user's own model, with the dialect of each to say what its weights mean.
#pragma once

#include "base/json.h"
#include "converters/matching/weights.h"
#include "optimizers/run.h"

namespace onnx_resume {

DescribedWeights DescribeWeights(const Run& run);

// Whether one dialect describes the weights of both.
bool HaveSameConventions(const Run& a, const Run& b);

// `request` has the model's "layout" (torch, keras or optax); its "weights" in its order, each with "name", "shape",
// "trainable" and perhaps "layer_class"; and the "mapping" and "checked" of MatchWeights, whose ways it returns.
Json MatchToModel(const Model& graph, const Run& run, const Json& request);

}  // namespace onnx_resume
