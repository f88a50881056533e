#pragma once

#include <map>
#include <vector>

#include "base/platform/output_file.h"
#include "base/tensor.h"

namespace onnx_resume {

struct Safetensors {
  std::vector<NamedTensor> tensors;  // Views of the file. Those of 8-bit floats and the like are left out.
  std::map<std::string, std::string> metadata;
};

bool LooksLikeSafetensors(std::string_view bytes);
Safetensors ReadSafetensors(const Bytes& bytes);

// The caller commits the file.
void WriteSafetensors(std::vector<NamedTensor> tensors, OutputFile& file,
                      const std::map<std::string, std::string>& metadata = {});

}  // namespace onnx_resume
