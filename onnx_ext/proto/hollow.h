// Reading a large ONNX file without reading its weights.
#pragma once

#include <string>
#include <string_view>

namespace onnx_resume {

// The location of external data that lies in the model file itself.
inline constexpr std::string_view kOwnFile{"\0", 1};

// The same serialized ModelProto, in which each large initializer is external data at its place in `model`.
// Refuses bytes that are no message, and a graph past the limit.
std::string Hollowed(std::string_view model);

}  // namespace onnx_resume
