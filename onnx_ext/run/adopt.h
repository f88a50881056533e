#pragma once

#include "onnx_ext/model.h"

namespace onnx_resume {

// The same step as a run of ours, which a framework can take. A run with a manifest is returned as it is.
// Standard optimizer nodes become their rules. Any other update becomes a rule of its own, if it takes each weight by
// itself.
Model Adopted(const Model& model);

}  // namespace onnx_resume
