// The checkpoint file of ONNX Runtime Training.
#pragma once

#include <map>

#include "base/tensor.h"

namespace onnx_resume {

struct TrainingCheckpoint {
  struct OptimizerState {
    int64_t step;
    double first_rate;
    std::map<std::string, std::map<std::string, Tensor>> moments;  // By weight, and then "momentum0" and "momentum1".
  };

  std::vector<NamedTensor> trained;
  std::vector<NamedTensor> frozen;
  bool has_only_names = false;
  std::vector<OptimizerState> groups;
};

bool LooksLikeTrainingCheckpoint(std::string_view bytes);

// Large tensors may lie in a second file, whose name ends in ".data".
TrainingCheckpoint ReadTrainingCheckpoint(const std::filesystem::path& path);

}  // namespace onnx_resume
