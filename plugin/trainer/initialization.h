#pragma once

#include "onnx_ext/model.h"

namespace onnx_resume {

// Runs the initialization graphs of a foreign file, if only zeros hold the place of what they give. Says whether it
// did.
bool InitializeIfNew(Model& model);

}  // namespace onnx_resume
