// A run in memory as a list of tensors, which has no limit of 2 GB.
#pragma once

#include "onnx_ext/model.h"

namespace onnx_resume {

// The bytes of the sealed model with empty initializers, and then those initializers in the order of their names.
std::vector<NamedTensor> PartsOf(const Model& model);
// It copies them, and verifies the checksums.
Model FromParts(const std::vector<NamedTensor>& parts);

}  // namespace onnx_resume
