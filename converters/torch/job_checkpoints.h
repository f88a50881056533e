// What the Trainer's `resume_from_checkpoint` and Lightning's `ckpt_path` take. `layout` is the run's StockLayout.
#pragma once

#include <filesystem>

#include "optimizers/run.h"

namespace onnx_resume::torch {

// It replaces any weights that the folder has.
void WriteTrainerFolder(const Run& run, const Json& layout, const std::filesystem::path& folder);

// `steps_per_epoch` is the user's word. `period` is the number of updates for one step of the scheduler.
void WriteLightningCheckpoint(const Run& run, const Json& layout, std::optional<int64_t> steps_per_epoch,
                              int64_t period, const std::filesystem::path& path);

}  // namespace onnx_resume::torch
