#pragma once

#include "onnx_ext/graph/builder.h"

namespace onnx_resume {

// Reverse-mode differentiation into standard operators. `seeds` are the gradients of `outputs`.
// The `inputs` and the `held` values count as independent, even if the graph computes them from others.
// The gradient of an input that the outputs do not depend on is absent. One refusal lists all nodes without a rule.
Values Differentiate(const Values& outputs, const Values& seeds, const Values& inputs, const Values& held = {});

// The values that a gradient can flow back to from `output`, not passing `cuts`. They are sorted by id.
Values GradientReach(Value output, const Values& cuts);

}  // namespace onnx_resume
