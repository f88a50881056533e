// Joins an optimizer's schedulers to its groups: which curve, stepped how often, and how far along.
#pragma once

#include <span>

#include "converters/assemble/export_options.h"
#include "converters/torch/checkpoint.h"

namespace onnx_resume::torch {

// How many batches the loop has seen, by the best evidence. `updates` is absent for a class that keeps no count.
struct Progress {
  std::optional<int64_t> batches;
  bool exact = false;  // It comes from the optimizer, and not from the loop's own count.
};
Progress ProgressOf(const Checkpoint& checkpoint, std::optional<int64_t> updates);

// Sets the rates, scheduled settings and clocks of `groups`, which are those of `stored`, and may raise `run.step`.
// `schedule` stands in for the stored schedulers, which are then replaced by its own state.
void AddSchedules(StoredOptimizer& stored, const Json& schedule, const Checkpoint& checkpoint,
                  const ExportOptions& options, const Progress& progress, std::span<Group> groups, Run& run);

}  // namespace onnx_resume::torch
