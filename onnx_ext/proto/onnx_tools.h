// ONNX's checker, text parser, inliner and version converter, on our mirror of its messages.
#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "onnx_ext/model.h"

namespace onnx_resume {

// The checker ignores training_info, so give it Concatenated(model) too.
absl::Status RunChecker(const Model& model);

// An entry of the node's metadata_props, or empty.
std::string MetadataOf(const Node& node, std::string_view key);

absl::StatusOr<Model> ParseModelText(const std::string& text);
absl::StatusOr<Function> ParseFunctionText(const std::string& text);
// Both are for a model of less than 2 GB, with its tensors inside.
absl::StatusOr<std::string> SerializeModel(const Model& model);
absl::StatusOr<Model> ParseModel(std::string_view bytes);

// Inlines the local functions, all but StopGradient, and converts an opset below kBaseOpset to that one.
// The model must have no training_info, which these tools would drop.
absl::StatusOr<Model> Normalize(const Model& model);

}  // namespace onnx_resume
