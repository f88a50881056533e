// The files that PyTorch and its trainers write, each read into one tree of objects.
#pragma once

#include <filesystem>

#include "converters/assemble/assembly.h"
#include "converters/containers/pickle.h"

namespace onnx_resume::torch {

using ReadObjects = const Pickled& (*)(const std::filesystem::path&, PickleStore&);

bool IsZip(const Input& input);
bool IsOldFile(const Input& input);
bool IsSafetensors(const Input& input);
const Pickled& ReadFile(const std::filesystem::path& path, PickleStore& store);

bool IsShardIndex(const Input& input);
const Pickled& ReadShards(const std::filesystem::path& index, PickleStore& store);

bool IsDistributed(const Input& input);
// The path is the folder, or its .metadata.
const Pickled& ReadDistributed(const std::filesystem::path& path, PickleStore& store);

bool IsFolder(const Input& input);
// A dict with an entry for each file, under its name up to the first dot.
const Pickled& ReadFolder(const std::filesystem::path& folder, PickleStore& store);

// Either format of torch.save. Tensors are views of `bytes`.
const Pickled& ReadTorchSave(const Bytes& bytes, PickleStore& store);

// "torch.FloatStorage" for float32, and so on. Empty if torch has no such class.
std::string_view StorageClassOf(DType dtype);

// The state of a dict that came from safetensors, whose keys are sorted.
inline constexpr std::string_view kSortedKeys = "sorted";

}  // namespace onnx_resume::torch
