#pragma once

#include "onnx_ext/model.h"

namespace onnx_resume {

// The metadata entry of such a model, with the step at which it was taken.
inline constexpr const char* kInferenceKey = "onnx_resume.inference_at_step";

// Such a model is written once, and is easier to ship as one file.
inline constexpr uint64_t kLargestSingleFile = uint64_t{1} << 30;

// A run's model for serving: without the training step, the optimizer state and whatever only those read.
Model InferenceModel(Model run, int64_t step);

}  // namespace onnx_resume
