// From a model's config to a Network.
#pragma once

#include <set>

#include "converters/assemble/objective.h"
#include "converters/keras/model/tracer.h"

namespace onnx_resume::keras {

// The model's weights, in the order of model.weights.
std::vector<WeightSpec> DiscoverWeights(const Json& model, const Dialect& dialect);

// `run.parameters` and `weights` are parallel. Adds to the run's assumptions and source.
std::vector<Use> BuildNetwork(const Json& model, const Objective& objective, const Dialect& dialect,
                              const std::vector<WeightSpec>& weights, Run& run, Network& network);

}  // namespace onnx_resume::keras
