// Rewrites of a whole step that are not tied to one operator. Each is an Importer::Interceptor.
#pragma once

#include "onnx_ext/graph/ops.h"

namespace onnx_resume::portable {

// In float32. No GPU has float64, and a browser has none to fall back on.
Values WithoutDoubles(const Node& node, const Values& inputs);

// For ONNX Runtime's OpenVINO provider. It leaves most nodes with a scalar to the CPU, and then fails to split the
// graph.
Values WithVectorsForScalars(const Node& node, const Values& inputs);

// tract does not count a computed bound of a Slice from the end. It hides extents, so apply it last.
Values WithBoundsInRange(const Node& node, const Values& inputs);

}  // namespace onnx_resume::portable
