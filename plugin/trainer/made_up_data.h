// Runs models on made-up data, to see whether two of them compute the same.
#pragma once

#include "onnx_ext/model.h"

namespace onnx_resume {

// Always the same for the same types: floats between 0 and 1, and integers that are 0 or 1, as ids and labels may be.
// An extent that is not fixed is `extent`.
std::vector<Tensor> MadeUpData(const std::vector<ValueInfo>& inputs, int64_t extent);

struct Prediction {
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
};
// The inference model's outputs. Without `inputs`, it makes some up.
Prediction Predict(Model model, const std::vector<Tensor>& inputs);

struct Losses {
  double first;
  double second;

  bool agree() const;
};
// Of two runs on the same batch. Their inputs are matched by position.
Losses LossesOnMadeUpData(const Model& first, const Model& second, bool dropout);

// Fails unless those agree without dropout.
void RequireSameLoss(const Model& run, const Model& other, std::string_view other_name);

}  // namespace onnx_resume
