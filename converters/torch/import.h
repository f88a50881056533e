// From a Run to the state dicts of stock PyTorch classes.
#pragma once

#include <filesystem>

#include "base/json.h"
#include "onnx_ext/model.h"
#include "optimizers/run.h"

namespace onnx_resume::torch {

// The optimizers of the source's layout, with their options as they are now. Empty if there is none, or the run was
// edited.
Json KeptOptimizers(const Run& run);

// The state of the run's ReduceLROnPlateau, or null.
Json PlateauState(const Run& run);
// Replaces it; null takes that scheduler away.
void KeepPlateau(const Json& state, Run& run);

// What the user says that their loop will do.
struct Loop {
  bool clips = false;
  std::optional<int64_t> steps_per_epoch = {};
};

// Writes a file for torch.load, if such a loop continues the run from it. Returns what it holds.
Strings Import(const Run& run, const std::filesystem::path& path, const Loop& loop);

}  // namespace onnx_resume::torch
