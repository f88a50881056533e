// A forward graph that someone else's exporter wrote.
#pragma once

#include <filesystem>

#include "onnx_ext/model.h"

namespace onnx_resume {

// Of a graph that we have translated from PyTorch's own. It has lost nothing, and has its own checks.
inline constexpr const char* kCaptureProducer = "onnx-resume capture";
// In its metadata, a line for each initializer that the model does not train.
inline constexpr const char* kUntrainedKey = "onnx_resume.untrained";

struct SourceGraph {
  // At kBaseOpset or later, without local functions, and computing in float32. Initializers keep their types.
  Model model;
  // Whether any node is in training mode. If none is, the exporter has probably switched them all off.
  bool in_training_mode = false;
  bool was_float32 = true;

  bool is_captured() const { return model.producer == kCaptureProducer; }
  bool from_torch() const { return model.producer == "pytorch" || is_captured(); }
};

// A model with training_info is refused, unless its training is to be dropped.
SourceGraph SourceGraphOf(Model model, bool drops_training = false);
SourceGraph ReadSourceGraph(const std::filesystem::path& path, bool drops_training = false);

// Whether an exporter made the name up, so that it tells nothing about the tensor.
bool IsGeneratedName(std::string_view name);

}  // namespace onnx_resume
