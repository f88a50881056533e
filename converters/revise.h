// A run that has gone on in a framework, with what its user has changed there.
#pragma once

#include "converters/export.h"

namespace onnx_resume {

// `changes` are those of onnx_resume_run_revise. The model and the loss are those of `forward`, which may be `model`.
Model Revise(const Model& model, const Model& forward, const Json& changes);

}  // namespace onnx_resume
