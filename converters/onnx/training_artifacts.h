// The artifacts of ONNX Runtime Training, with their checkpoint.
#pragma once

#include "converters/assemble/assembly.h"

namespace onnx_resume {

// The input is the checkpoint file, or the folder of it.
bool IsTrainingArtifacts(const Input& input);
Reader OpenTrainingArtifacts(const Input& input, const ExportOptions& options);

}  // namespace onnx_resume
