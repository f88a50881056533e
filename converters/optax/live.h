#pragma once

#include "converters/assemble/assembly.h"

namespace onnx_resume::optax {

inline bool IsLive(const Input& input) { return Member(input.state, "framework") == "optax"; }
Reader OpenLive(const Input& input, const ExportOptions& options);

}  // namespace onnx_resume::optax
