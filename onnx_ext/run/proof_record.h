// What a host has proved about a run, by comparing it with the model that it came from.
#pragma once

#include "base/json.h"
#include "onnx_ext/model.h"

namespace onnx_resume {

// `proof` has `proved`, a list of sentences for the manifest, and perhaps `shapes`, the inputs' and targets' shapes
// with a number for each axis that was not proved to vary.
Model WithProof(Model model, const Json& proof);

}  // namespace onnx_resume
