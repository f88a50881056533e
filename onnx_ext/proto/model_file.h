// ONNX files on disk. Unlike ONNX's own helpers, these also handle the external data of training_info.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>

#include "onnx_ext/model.h"

namespace onnx_resume {

// A quick look at the first bytes.
bool LooksLikeOnnx(std::string_view bytes);

// External data is mapped, not read, and must lie in the model's own folder.
absl::StatusOr<Model> ReadModel(const std::filesystem::path& path);

inline constexpr uint64_t kInlineLimit = uint64_t{64} << 20;

// Initializers that total more than `inline_limit` bytes go to `<name>.<hash of the data>.data` beside the file.
// The data's name is new whenever its content is, so renaming the model file replaces the pair at one stroke.
absl::Status WriteModel(const Model& model, const std::filesystem::path& path, uint64_t inline_limit = kInlineLimit);

}  // namespace onnx_resume
