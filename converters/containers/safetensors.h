#pragma once

#include <absl/status/status.h>

#include <vector>

#include "optimizers/support/output_file.h"
#include "optimizers/tensor.h"

namespace onnx_resume {

// The caller commits the file.
absl::Status WriteSafetensors(std::vector<NamedTensor> tensors, OutputFile& file);

}  // namespace onnx_resume
