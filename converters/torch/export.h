// PyTorch's checkpoints and live loops as sources.
#pragma once

#include "converters/torch/checkpoint.h"

namespace onnx_resume::torch {

Reader ReaderOf(Checkpoint checkpoint);

// For a format that gives a tree of objects, as torch.load would.
template <ReadObjects kRead>
Reader Open(const Input& input, const ExportOptions& options) {
  return ReaderOf(ReadCheckpoint(input.path, kRead, options.ignore_keys));
}

inline bool IsLive(const Input& input) { return Member(input.state, "framework") == "torch"; }
Reader OpenLive(const Input& input, const ExportOptions& options);
// The graph that comes with a live state, or that of `file` if it is a .pt2.
std::optional<Model> CapturedGraph(const Input& input, const std::filesystem::path& file);

// None yet, but --optimizer may name one of PyTorch's classes.
std::unique_ptr<PendingOptimizers> NewOptimizers(Assembly& assembly);

}  // namespace onnx_resume::torch
