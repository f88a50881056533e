#pragma once

#include "converters/matching/weights.h"

namespace onnx_resume {

// What the nodes that read a weight say of it.
struct GraphUse {
  Axes axes;
  Shape feature_map;                   // Its extents, if the weight multiplies a flattened one.
  std::optional<bool> channels_first;  // In that map, if the graph shows it.
  Role role = Role::kWeight;
};

// By the weights' names.
using GraphUses = std::map<std::string, GraphUse>;

// Nothing if the model has no graph.
std::optional<GraphUses> UsesInGraph(Model model);

}  // namespace onnx_resume
