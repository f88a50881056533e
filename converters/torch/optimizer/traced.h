// The groups of an optimizer whose step was traced.
#pragma once

#include "converters/torch/checkpoint.h"

namespace onnx_resume::torch {

// Without their names and parameters.
std::vector<Group> TracedGroups(const StoredOptimizer& stored, const Traced& traced,
                                const std::vector<NamedWeight>& weights);

}  // namespace onnx_resume::torch
