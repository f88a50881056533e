#pragma once

#include <map>

#include "onnx_ext/graph/builder.h"

namespace onnx_resume {

// Both are float32 scalars. A label that the loss ignores is not counted.
struct Accuracy {
  Value correct;
  Value counted;
};

// For each of the `arrays` that gives the labels of a cross-entropy in `loss`, by its name. It reads the loss's own
// nodes, so labels that the model shifts or masks are compared as the loss sees them.
std::map<std::string, Accuracy> AccuraciesIn(Value loss, const Values& arrays);

}  // namespace onnx_resume
