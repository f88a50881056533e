// Libraries that save with torch.save. Each knows what its own entries mean, beyond what their structure shows.
#pragma once

#include <set>

#include "converters/torch/checkpoint.h"

namespace onnx_resume::torch {

struct Conventions {
  Checkpoint& checkpoint;
  std::function<bool(const std::string& key)> is_left_out;  // By the user.
  std::set<std::string> understood = {};                    // Entries that need no search.
  // The keys of the trained weights and of their average, where those would mislead.
  std::string trained = {};
  std::string average = {};
  std::optional<double> average_decay = {};
  LibraryScheduler scheduler = {};
};

// Each does nothing with another's checkpoint.
void TakeLightning(const Pickled& root, Conventions& conventions);
void TakeMMEngine(const Pickled& root, Conventions& conventions);
void TakeTimm(const Pickled& root, Conventions& conventions);

// From the state dict of one of timm's schedulers in a loop of the user's. `epoch` is the checkpoint's.
LibraryScheduler TimmScheduler(Json state, std::optional<int64_t> epoch);
// From `param_schedulers`, after so many batches, of which `accumulated` make an update.
LibraryScheduler MMEngineScheduler(Json states, int64_t batches, std::optional<int64_t> epoch_length,
                                   int64_t accumulated);
// From the "scheduler" of a config, after so many of its steps. `rate` is that of the config's optimizer, or null.
LibraryScheduler DeepSpeedScheduler(Json config, int64_t position, Json rate);

bool IsDeepSpeed(const Input& input);
Reader OpenDeepSpeed(const Input& input, const ExportOptions& options);

bool IsStableBaselines(const Input& input);
Reader OpenStableBaselines(const Input& input, const ExportOptions& options);

}  // namespace onnx_resume::torch
