// A derivative that the user wrote. Its nodes stand in the graph beside those of the function, and read a placeholder
// for the gradient of the results. Differentiation builds them again on the real one, so they need not be linear in it.
#pragma once

#include "onnx_ext/graph/ops.h"

namespace onnx_resume {

// The placeholders, in the shapes of the float `results`.
Values Cotangents(const Values& results);

// The `results` again. Through them, each input gets its one of the `gradients`, which are made from the Cotangents.
Values WithGradients(const Values& results, const Values& inputs, const Values& gradients);

// What a WithGradient node hands to its input, for the gradient of its result.
Value WrittenGradient(const BuiltNode& node, Value upstream);

}  // namespace onnx_resume
