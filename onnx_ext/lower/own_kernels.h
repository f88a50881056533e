#pragma once

#include "onnx_ext/graph/builder.h"

namespace onnx_resume {

// Gives the model, which ModelOf has made for `outputs`, nodes that compute the same with the trainer's own kernels.
void UseOwnKernels(GraphBuilder& builder, const Values& outputs, Model& model);

}  // namespace onnx_resume
