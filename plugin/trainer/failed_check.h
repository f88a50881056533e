#pragma once

#include <optional>
#include <span>

#include "onnx_ext/lower/lower.h"
#include "optimizers/run.h"

namespace onnx_resume {

// A batch that fails a check may break a later node, and then the step returns nothing.
// This runs only as far as the checks, and gives the message of the first that fails.
std::optional<std::string> FailedCheck(const Model& model, std::span<const Tensor> batch, const LowerOptions& options);

// Refuses inputs of the inference model that a step would refuse for their values.
void RequireValidInputs(const Model& model, const Run& run, std::span<const Tensor> inputs);

}  // namespace onnx_resume
