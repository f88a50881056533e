#include "converters/containers/safetensors.h"

#include <absl/strings/str_replace.h>

#include <algorithm>

#include "optimizers/support/json.h"
#include "optimizers/support/status.h"

namespace onnx_resume {

absl::Status WriteSafetensors(std::vector<NamedTensor> tensors, OutputFile& file) {
  // With the widest types first, every tensor is aligned.
  std::ranges::stable_sort(tensors, std::greater<>(),
                           [](const NamedTensor& named) { return SizeOf(named.tensor.dtype()); });
  nlohmann::json entries = nlohmann::json::object();
  uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const std::string dtype = absl::StrReplaceAll(
        NameOf(tensor.dtype()), {{"bfloat", "BF"}, {"float", "F"}, {"uint", "U"}, {"int", "I"}, {"bool", "BOOL"}});
    entries[name] = {
        {"dtype", dtype}, {"shape", tensor.shape()}, {"data_offsets", {offset, offset + tensor.byte_size()}}};
    offset += tensor.byte_size();
  }
  std::string header = entries.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const uint64_t header_size = header.size();
  RETURN_IF_ERROR(file.Write({reinterpret_cast<const char*>(&header_size), sizeof(header_size)}));
  RETURN_IF_ERROR(file.Write(header));
  for (const auto& [name, tensor] : tensors) {
    RETURN_IF_ERROR(tensor.ForEachChunk([&](std::string_view chunk) { return file.Write(chunk); }));
  }
  return absl::OkStatus();
}

}  // namespace onnx_resume
