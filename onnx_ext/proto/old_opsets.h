// Where ONNX's version converter would change what a node means, or has no way at all.
#pragma once

#include "onnx_ext/model.h"

namespace onnx_resume {

// Writes such nodes of the model's opset in operators that mean the same in every later one.
void RespellBeforeConversion(Graph& graph, int64_t opset);
// For a graph that has been converted from `opset`.
void RestoreMeaningAfterConversion(Graph& graph, int64_t opset);

}  // namespace onnx_resume
