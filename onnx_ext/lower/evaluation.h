// A run's loss as a framework evaluates it: without dropout, and with the running statistics.
#pragma once

#include "onnx_ext/lower/lower.h"

namespace onnx_resume {

inline constexpr const char* kCorrectPrefix = "correct/";
inline constexpr const char* kCountedPrefix = "counted/";

struct EvaluationStep {
  // Its loss and its checks are those of the evaluation, and it has only the state and the fixed tensors that they
  // read.
  TrainingStep step;
  // `loss`, each `check/<name>`, and then `correct/<labels>` and `counted/<labels>` for each accuracy.
  NamedValues outputs;
};

EvaluationStep LowerEvaluation(const Model& model, const std::set<std::string>& fed, bool checks_integers);

// From the data and the state to those outputs.
Model EvaluationModel(EvaluationStep& evaluation);

}  // namespace onnx_resume
