#pragma once

#include "base/json.h"

namespace onnx_resume::torch {

// Adds to a program's `nodes` those that compute a guard, which is Python such as "L['x'].size()[0] % 2 == 0".
// Returns the reference to the result.
Json AddGuardNodes(std::string_view guard, Json& nodes);

}  // namespace onnx_resume::torch
