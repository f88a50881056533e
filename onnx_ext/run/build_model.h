#pragma once

#include "onnx_ext/run/network.h"

namespace onnx_resume {

// Outputs of a run's algorithm, and of a lowered step.
inline constexpr const char* kLossName = "loss";
inline constexpr const char* kRateName = "learning_rate";
inline constexpr const char* kPredictionPrefix = "prediction/";
inline constexpr const char* kNextPrefix = "next/";
inline constexpr const char* kCheckPrefix = "check/";
// How the names of the checks on a batch's values begin: all, those that read only inputs, and the others.
inline constexpr const char* kBatchCheck = "batch/";
inline constexpr const char* kInputCheck = "batch/input_";
inline constexpr const char* kTargetCheck = "batch/target_";
// A condition on a batch's sizes. It was found in training, so it says nothing of inference.
inline constexpr const char* kSizeCheck = "batch/size_";

// The run file's content: the inference graph, one training step in training_info, and the manifest.
// It adds nodes to the network's builder, so call it once.
Model BuildRunModel(const Run& run, Network& network);

}  // namespace onnx_resume
