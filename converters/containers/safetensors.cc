#include "converters/containers/safetensors.h"

#include <absl/strings/str_replace.h>

#include <algorithm>

#include "base/json.h"
#include "base/limits.h"
#include "base/refusal.h"

namespace onnx_resume {

namespace {

// The format's own limit.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;

uint64_t HeaderSize(std::string_view bytes) {
  uint64_t size = 0;
  bytes.copy(reinterpret_cast<char*>(&size), sizeof(size));
  return size;
}

Tensor TensorAt(const nlohmann::json& entry, DType dtype, const Bytes& data) {
  const std::vector<uint64_t> range = entry.at("data_offsets");
  if (range.size() != 2) Refuse(Corrupt("its data_offsets are not a start and an end. Copy or save the file again."));
  return Tensor::View(dtype, entry.at("shape").get<Shape>(), data.Slice(range[0], range[1] - range[0]));
}

}  // namespace

bool LooksLikeSafetensors(std::string_view bytes) {
  return bytes.size() > 8 && bytes[8] == '{' && HeaderSize(bytes) <= kMaxHeaderBytes;
}

Safetensors ReadSafetensors(const Bytes& bytes) {
  if (!LooksLikeSafetensors(bytes.view())) Refuse(Corrupt("this is not a safetensors file. Copy or save it again."));
  const Bytes header = bytes.Slice(8, HeaderSize(bytes.view()));
  const Bytes data = bytes.Slice(8 + header.size(), bytes.size() - 8 - header.size());
  const auto entries = At("its header", [&] { return ParseListing(header.view()); });
  limits::Expansion expansion(bytes.size());
  Safetensors file;
  for (const auto& [name, entry] : entries.items()) {
    if (name == "__metadata__") {
      if (entry.is_object()) entry.get_to(file.metadata);
      continue;
    }
    const DType dtype = DTypeFromName(
        absl::StrReplaceAll(entry.at("dtype").get<std::string>(),
                            {{"BF", "bfloat"}, {"F", "float"}, {"U", "uint"}, {"I", "int"}, {"BOOL", "bool"}}));
    if (dtype == DType::kUnknown) continue;
    file.tensors.push_back({name, At("the tensor '" + name + "'", [&] { return TensorAt(entry, dtype, data); })});
    expansion.Take(static_cast<double>(file.tensors.back().tensor.byte_size()));
  }
  return file;
}

void WriteSafetensors(std::vector<NamedTensor> tensors, OutputFile& file,
                      const std::map<std::string, std::string>& metadata) {
  // With the widest types first, every tensor is aligned.
  std::ranges::stable_sort(tensors, std::greater<>(),
                           [](const NamedTensor& named) { return SizeOf(named.tensor.dtype()); });
  nlohmann::json entries = nlohmann::json::object();
  if (!metadata.empty()) entries["__metadata__"] = metadata;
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
  file.Write({reinterpret_cast<const char*>(&header_size), sizeof(header_size)});
  file.Write(header);
  for (const auto& [name, tensor] : tensors) {
    tensor.ForEachChunk([&](std::string_view chunk) { return file.Write(chunk); });
  }
}

}  // namespace onnx_resume
