// Files that one file of a checkpoint names: shards, external data and the like.
#pragma once

#include <filesystem>
#include <string>

#include "base/bytes.h"

namespace onnx_resume {

bool IsFile(const std::filesystem::path& path);

// Empty for a folder, or where nothing is.
inline Bytes MapIfFile(const std::filesystem::path& path) { return IsFile(path) ? Bytes::MapFile(path) : Bytes(); }

// The file `name`, which the file `namer` gives. It must lie in the folder of that, also once links are followed.
// A Hugging Face cache links each file of a snapshot to the repository's blobs/, which counts as the same folder.
Bytes MapBeside(const std::filesystem::path& namer, const std::string& name);

}  // namespace onnx_resume
