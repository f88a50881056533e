// A step as an ordinary model, from data and state to `loss`, `check/<name>` and `next/<name>`.
#pragma once

#include "onnx_ext/lower/lower.h"

namespace onnx_resume {

// A check on the batch's values is no output: it makes the step fail.
Model StepModel(TrainingStep& step);

// For runtimes in which no node can fail on purpose. Every check is an output, and one more is that the loss and the
// next state are finite. The step must have been lowered with `obeys_checks`.
Model GuardedStepModel(TrainingStep& step);

// Says in the metadata what each check means and what a batch holds, for whoever runs the model.
void DescribeBatchAndChecks(const TrainingStep& step, Model& model);

// A float32 scalar that is finite if all of `x` is.
Value Witness(Value x);
// Whether the state can become NaN or infinite, and is not so already.
bool MustStayFinite(const TrainingStep::State& state);

}  // namespace onnx_resume
