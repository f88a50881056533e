#pragma once

#include <optional>
#include <span>

#include "onnx_ext/model.h"

namespace onnx_resume {

// A batch that fails a check may break a later node, and then the step returns nothing.
// This runs only as far as the checks, and gives the message of the first that fails.
std::optional<std::string> FailedCheck(const Model& model, std::span<const Tensor> batch, bool dropout);

}  // namespace onnx_resume
