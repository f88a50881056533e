// Any ONNX model as a source, on which a new run starts.
#pragma once

#include "converters/assemble/assembly.h"

namespace onnx_resume {

bool IsOnnxModel(const Input& input);
Reader OpenOnnxModel(const Input& input, const ExportOptions& options);

}  // namespace onnx_resume
