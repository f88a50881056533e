// A run that has gone on in a framework, with what its user has changed there.
#pragma once

#include "converters/assemble/assemble.h"

namespace onnx_resume {

// `changes` are those of onnx_resume_run_revise. The model and the loss are those of `forward`, which may be `model`.
// `revise_optimizers` takes the changes that are in the framework's own terms.
Model Revise(const Model& model, const Model& forward, const Json& changes,
             absl::FunctionRef<void(Config&, Run&)> revise_optimizers);

}  // namespace onnx_resume
