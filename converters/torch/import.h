// From a Run to the state dicts of stock PyTorch classes.
#pragma once

#include <filesystem>

#include "onnx_ext/model.h"
#include "optimizers/run.h"
#include "optimizers/support/json.h"

namespace onnx_resume::torch {

// Keeps in the run's source how its checkpoint was laid out: the names of each weight, and for each optimizer its
// class, parameter groups, schedulers, and the weight behind each number.
void KeepLayout(const std::vector<Strings>& names, const Json& optimizers, Run& run);

// The optimizers of that layout, with their options as they are now. Empty if there is none, or the run was edited.
Json KeptOptimizers(const Run& run);

// Writes a file for torch.load. Returns what the user's loop must know.
absl::StatusOr<Strings> Import(const Run& run, const std::filesystem::path& path);

}  // namespace onnx_resume::torch
