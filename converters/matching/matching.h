// Which weight of one model is which of another's, and how to get from one layout to the other.
#pragma once

#include "base/json.h"
#include "converters/matching/weights.h"

namespace onnx_resume {

struct MatchOptions {
  Json mapping = Json::object();  // From the run's weights or layers to the model's.
  bool checked = true;            // Whether the caller can tell a right way from a wrong one.
  bool knows_channels = false;    // Both sides say for certain where a flattened feature map has its channels.
};

// From the weights of a run, whose `graph` may be empty, to those of a model. Returns the ways worth checking, the
// likeliest first; or the only way, if there is no check.
//
// A way is a list of links. Each has a "target" index, and "terms" whose sum that weight is: a "parameter" of the run
// with the steps "there" and "back". A term that the sum hides is a "shadow".
Json MatchWeights(DescribedWeights run, const Model& graph, DescribedWeights model, const MatchOptions& options);

}  // namespace onnx_resume
