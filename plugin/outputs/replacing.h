// What an output may replace, unless the user forces it.
#pragma once

#include <filesystem>

#include "onnx_ext/model.h"

namespace onnx_resume {

enum class OutputKind : uint8_t { kRun, kStep, kState, kPage, kLog, kTorch, kKeras, kInference };

inline constexpr std::string_view kLogHeader = "step,loss,learning_rate";

// By its content.
bool IsOfKind(const Bytes& content, OutputKind kind);

// Refuses if a file of another kind is there. `force` is how the user can insist, such as "add --force".
void RequireSameKind(const std::filesystem::path& path, OutputKind kind, std::string_view force);

// The same for what `import` writes for that target. A Trainer's folder must be new or empty.
void RequireRoomForImport(const std::filesystem::path& path, std::string_view target, std::string_view force);

// Refuses if `model` comes straight from an export, and the run that is there has been trained beyond it.
void RequireNoProgressLost(const std::filesystem::path& path, const Model& model, int64_t step, std::string_view force);

}  // namespace onnx_resume
