#pragma once

#include "base/json.h"

namespace onnx_resume::torch {

// The class and the arguments that made the scheduler with this state, as {"name": ..., "kwargs": ...}.
// `options` are those of the group, which is number `index` of its optimizer.
Json CallOfScheduler(const Json& state, const Json& options, size_t index);

}  // namespace onnx_resume::torch
