#pragma once

#include "onnx_ext/graph/builder.h"

namespace onnx_resume {

// If `node` gives a draw of graph/noise.h, the very same numbers from float32 arithmetic; otherwise nothing.
// GPUs have no int64, and OpenVINO narrows it without a word.
Values DrawInFloats(const Node& node, const Values& inputs);

}  // namespace onnx_resume
