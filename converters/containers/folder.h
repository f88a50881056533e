// Files that one file of a checkpoint names: shards, and the like.
#pragma once

#include <filesystem>
#include <string>

#include "optimizers/support/bytes.h"
#include "optimizers/support/status.h"

namespace onnx_resume {

inline bool IsFile(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

// Refuses a name that leads out of the folder. The file itself may be a link, as in a Hugging Face cache.
inline absl::StatusOr<Bytes> MapInFolder(const std::filesystem::path& folder, const std::string& name) {
  const std::filesystem::path relative = std::filesystem::path(name).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") {
    return Invalid("it names the file '", name, "', outside its own folder. Keep a checkpoint's files together.");
  }
  return Bytes::MapFile(folder / relative);
}

}  // namespace onnx_resume
