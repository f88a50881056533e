// The checksums in a run's manifest: one for each tensor, and one for each other part. A file without a manifest has
// none, and passes.
#pragma once

#include "onnx_ext/proto/model_file.h"

namespace onnx_resume {

// The metadata of a model whose initializers have these checksums.
std::map<std::string, std::string> SealedMetadata(const Model& model, const Checksums& tensors);
Model Sealed(Model model);

// Refuses a model that has changed since it was sealed.
void VerifyChecksums(const Model& model);
// The same, but a large tensor is verified only as it is read, so that a copy passes over it once.
void VerifyLazily(Model& model);

// Takes from the manifest what another program's edits have made untrue. Returns the parts and tensors that it changed.
Strings AcceptEdits(Model& model);

}  // namespace onnx_resume
