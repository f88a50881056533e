// Most ONNX graphs are exported for inference. What they have lost is read from the weights and the optimizer state,
// or asked.
#pragma once

#include "converters/assemble/assembly.h"

namespace onnx_resume {

// What a config of the model says.
struct ModelHints {
  std::string dropout;  // Where it has a rate above 0.
  std::optional<int64_t> vocabulary;
  std::optional<int64_t> padding_token;
};

std::unique_ptr<GraphRepairs> RepairsOfInferenceGraph(Assembly& assembly, ModelHints hints = {});

}  // namespace onnx_resume
