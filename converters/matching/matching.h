// Which weight of a user's own model is which of a run's, and how to get from one layout to the other.
#pragma once

#include "base/json.h"
#include "onnx_ext/model.h"
#include "optimizers/run.h"

namespace onnx_resume {

// `request` has the "layout" (torch or keras), the model's "weights" in its order, each with "name", "shape" and
// "trainable", a "mapping" from the run's weights or layers to the model's, and whether the result is "checked"
// against the graph. Returns the ways worth checking, the likeliest first; or the only way, if there is no check.
//
// A way is a list of links. Each has a "target" index, and "terms" whose sum that weight is: a "parameter" of the run
// with the steps "there" and "back". A term that the sum hides is a "shadow".
Json MatchWeights(const Model& model, const Run& run, const Json& request);

}  // namespace onnx_resume
