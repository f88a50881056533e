// Entries of a PyTorch checkpoint that a run cannot hold, told by their keys and their structure.
#pragma once

#include <optional>

#include "converters/containers/pickle.h"
#include "optimizers/run.h"

namespace onnx_resume::torch {

// A copy of the weights that the optimizer does not train, such as `model_ema` or `teacher`.
bool IsSideCopy(const std::string& path);
bool IsAverage(const std::string& path);
OpenQuestion QuestionOnSideCopy(const std::string& path);

// The state of one of timm's or MMEngine's schedulers.
bool IsForeignScheduler(const Pickled& object);
bool IsNamedLikeScheduler(const std::string& key);
OpenQuestion QuestionOnScheduler(const std::string& path);

// Nothing for a callback of Lightning's that only watches.
std::optional<OpenQuestion> QuestionOnCallback(const std::string& name);
// Without its arguments, as --ignore-key takes it.
std::string CallbackPath(const std::string& name);

}  // namespace onnx_resume::torch
