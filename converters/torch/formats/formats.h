// The files that PyTorch and its trainers write, each read into one tree of objects.
#pragma once

#include <filesystem>

#include "converters/containers/pickle.h"

namespace onnx_resume::torch {

struct FormatEntry {
  std::string_view name;
  std::string_view written_by;  // For the manual.
  bool (*recognizes)(const std::filesystem::path&);
  const Pickled& (*read)(const std::filesystem::path&, PickleStore&);
};
const std::vector<FormatEntry>& Formats();

// By content. Null if it is none of them.
const FormatEntry* FindFormat(const std::filesystem::path& path);

bool LooksLikeTorchZip(const Bytes& bytes);
bool LooksLikeOldTorchFile(std::string_view bytes);
// Either format of torch.save. Tensors are views of `bytes`.
const Pickled& ReadTorchSave(const Bytes& bytes, PickleStore& store);

// "torch.FloatStorage" for float32, and so on. Empty if torch has no such class.
std::string_view StorageClassOf(DType dtype);

const Pickled& ReadDistributed(const std::filesystem::path& folder, PickleStore& store);

// The state of a dict that came from safetensors, whose keys are sorted.
inline constexpr std::string_view kSortedKeys = "sorted";

}  // namespace onnx_resume::torch
