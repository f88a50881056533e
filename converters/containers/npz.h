#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <map>
#include <string>

#include "base/tensor.h"

namespace onnx_resume {

// NumPy's savez and savez_compressed. An array that holds no numbers is an error only for whoever wants it.
using Arrays = std::map<std::string, absl::StatusOr<Tensor>>;
Arrays ReadNpz(const std::filesystem::path& path);
Tensor ReadNpy(const Bytes& bytes);

}  // namespace onnx_resume
