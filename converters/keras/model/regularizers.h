// Regularizers and constraints, from their serialized form.
#pragma once

#include "base/json.h"
#include "onnx_ext/graph/ops.h"
#include "optimizers/run.h"

namespace onnx_resume::keras {

// A scalar to add to the loss.
Value Penalty(const Json& regularizer, Value x);

Spec ConstraintSpec(const Json& constraint, int64_t rank);

// x over its norm along the axes, or over `smallest_norm` if that is larger.
Value UnitNormalize(Value x, const Ints& axes, double smallest_norm = 1e-6);

}  // namespace onnx_resume::keras
