// The optimizers of schedulefree keep their counts in each group, where a run has them with each weight.
#pragma once

#include "converters/torch/checkpoint.h"

namespace onnx_resume::torch {

void TakeScheduleFreeState(StoredOptimizer& stored);

// After optimizer.eval(), a model holds the mean of its weights, and not the point at which it is trained.
void LeaveEvalMode(const StoredOptimizer& stored, const std::string& id, Parameter& parameter);

// The way back.
bool IsKeptInGroup(std::string_view slot);
void SetScheduleFreeState(const Run& run, const Group& group, Json& options);

}  // namespace onnx_resume::torch
