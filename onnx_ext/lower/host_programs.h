// Parts of a run as lists of nodes in JSON, for a host to execute with its own tensor operations.
// A tensor in an attribute is {"tensor": its index in `tensors`}.
#pragma once

#include "base/json.h"
#include "onnx_ext/model.h"
#include "optimizers/run.h"

namespace onnx_resume {

// One update, in the algebra's operators and SumRows(rows, ids). Its inputs are the state, "gradient/<weight>",
// "ids/<weight>" for a table with sparse rows, and each group's rate: the present one if `rates_are_given`, and
// otherwise the base of its schedule.
Json UpdateProgram(Run run, bool rates_are_given, std::vector<NamedTensor>& tensors);

// The model for inference and for training, its loss, statistics and checks. Any operator that is not in `operators` is
// expanded, if it can be.
Json ForwardProgram(const Model& model, const Run& run, const Strings& operators, std::vector<NamedTensor>& tensors);

// The `loss` of the inference model, and its checks.
Json EvaluationProgram(const Model& model, const Strings& operators, std::vector<NamedTensor>& tensors);

}  // namespace onnx_resume
