// ONNX's checker, text parser, inliner and version converter, on our mirror of its messages.
#pragma once

#include <string>

#include "onnx_ext/model.h"

namespace onnx_resume {

// The checker ignores training_info, so give it Concatenated(model) too.
void RunChecker(Model model);

// An entry of the node's metadata_props, or empty.
std::string MetadataOf(const Node& node, std::string_view key);

Function ParseFunctionText(const std::string& text);
// Both are for a model of less than 2 GB, with its tensors inside.
std::string SerializeModel(const Model& model);
Model ParseModel(std::string_view bytes);

// Inlines the local functions, all but StopGradient, and converts an opset below kBaseOpset to that one.
// The model must have no training_info, which these tools would drop.
Model Normalize(const Model& model);

// The graph that gives a new run its first values, and for each initializer the output that it takes.
struct Initialization {
  Graph graph;
  std::vector<std::pair<std::string, std::string>> binding = {};
};
// Nothing if it assigns to no initializer.
std::optional<Initialization> InitializationOf(const Training& training);

}  // namespace onnx_resume
