// The arrays that `train` and `eval` read.
#pragma once

#include <vector>

#include "converters/containers/npz.h"

namespace onnx_resume {

struct DataFiles {
  Arrays arrays;
  // For an array that is spread over several files, its rows after those of the first.
  std::map<std::string, std::vector<Tensor>> later_shards = {};
};

// An .npz file, a safetensors file, or a folder of .npy files or of those. Files whose names differ only in their
// numbers are shards. Nothing is read into memory.
DataFiles ReadDataFiles(const std::filesystem::path& path);

}  // namespace onnx_resume
