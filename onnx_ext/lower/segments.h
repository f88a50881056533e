// ONNX Runtime takes quadratic time to open a graph, so a long one is cut into models that run one after another.
#pragma once

#include "onnx_ext/graph/builder.h"

namespace onnx_resume {

struct Segments {
  Strings inputs;
  Strings outputs;
  // Each reads, by name, the `inputs` and the outputs of those before it. A single one is the model as it was.
  std::vector<Model> models;
};

// The nodes must be in order, and made by `builder`.
Segments CutIntoSegments(Model model, const GraphBuilder& builder, size_t most_segments);

}  // namespace onnx_resume
