#pragma once

#include "onnx_ext/model.h"

namespace onnx_resume {

struct Branch {
  std::string name;  // For messages.
  Model model;
  double weight = 1;
};

// One run from several that went on from the same one. Weights, statistics and slots are weighted averages.
// Counters, and whatever follows from them, are those of the branch at the highest step; of equals, the first.
// A branch of weight 0 is left out. The result reads the branches' tensors when its own are read.
Model Merge(std::vector<Branch> branches);

}  // namespace onnx_resume
