// From what the Python package gathers of a live training loop to a Run and its Network.
#pragma once

#include "converters/export.h"

namespace onnx_resume {

// In `state`, a tensor is its index in `tensors`.
Exported ExportLive(const Json& state, const std::vector<NamedTensor>& tensors, const Json& options);

// The keys are the command's options, with underscores.
ExportOptions OptionsFromJson(const Json& json);

}  // namespace onnx_resume
