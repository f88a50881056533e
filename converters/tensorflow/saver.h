// The checkpoints of TensorFlow 1's Saver, with their MetaGraph.
#pragma once

#include "converters/assemble/assembly.h"

namespace onnx_resume::tf1 {

bool IsSaver(const Input& input);
Reader OpenSaver(const Input& input, const ExportOptions& options);

}  // namespace onnx_resume::tf1
