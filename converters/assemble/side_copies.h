// Copies of the weights that no optimizer trains, such as `model_ema` or `teacher`.
#pragma once

#include <map>

#include "converters/assemble/export_options.h"
#include "optimizers/run.h"

namespace onnx_resume {

// These go by the words in the copy's key.
bool IsAverage(const std::string& path);
bool IsSideCopy(const std::string& path);

OpenQuestion QuestionOnSideCopy(const std::string& path);

// A moving average of the weights, as a checkpoint holds it.
struct SavedAverage {
  std::string key;
  std::map<std::string, Tensor> tensors = {};  // By the names of the weights.
  std::optional<double> decay = {};            // If the checkpoint records it.
};

// Makes it a step of the optimizers if its decay is known, and otherwise asks. `names_of` gives a weight's names.
void CarryAverage(const std::optional<SavedAverage>& average, const ExportOptions& options,
                  absl::FunctionRef<Strings(size_t weight)> names_of, Run& run);

}  // namespace onnx_resume
