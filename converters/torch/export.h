// From a PyTorch checkpoint and its exported graph, or from a graph alone, to a Run and its Network.
#pragma once

#include "converters/export.h"
#include "converters/torch/checkpoint.h"

namespace onnx_resume::torch {

Exported Export(Checkpoint checkpoint, ExportOptions options);

// A new run on any ONNX model.
Exported StartOnGraph(const std::filesystem::path& path, ExportOptions options);

}  // namespace onnx_resume::torch
