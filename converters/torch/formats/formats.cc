#include "converters/torch/formats/formats.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include <algorithm>
#include <set>

#include "base/folder.h"
#include "base/refusal.h"
#include "converters/containers/safetensors.h"

namespace onnx_resume::torch {
namespace {

namespace fs = std::filesystem;
using Kind = Pickled::Kind;

const Pickled& ReadSafetensorsFile(const Bytes& bytes, PickleStore& store) {
  const Safetensors file = ReadSafetensors(bytes);
  Pickled& dict = store.Add({.kind = Kind::kDict, .text = kSortedKeys});
  std::map<std::string, const Pickled*> by_name;
  for (const auto& [name, tensor] : file.tensors)
    dict.entries.emplace_back(&store.AddText(name), by_name[name] = &store.AddTensor(tensor));
  // save_model lists each name of a tied tensor that it left out.
  for (const auto& [alias, kept] : file.metadata) {
    if (by_name.contains(kept) && !by_name.contains(alias))
      dict.entries.emplace_back(&store.AddText(alias), by_name[kept]);
  }
  return dict;
}

const Pickled& ReadBytes(const Bytes& bytes, PickleStore& store) {
  return LooksLikeSafetensors(bytes.view()) ? ReadSafetensorsFile(bytes, store) : ReadTorchSave(bytes, store);
}

std::set<std::string> ShardsOf(const fs::path& index) {
  const nlohmann::json json = At(index.string(), [&] { return ParseListing(Bytes::MapFile(index).view()); });
  std::set<std::string> shards;
  for (const nlohmann::json& shard : json.at("weight_map")) shards.insert(shard.get<std::string>());
  return shards;
}

// What in a folder may hold state, by name.
std::set<fs::path> PartsOf(const fs::path& folder) {
  static const std::set<std::string> extensions = {".pt", ".pth", ".bin", ".ckpt", ".safetensors"};
  std::set<fs::path> parts;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (name.starts_with('.') || name.starts_with("rng_state") || name.starts_with("sampler")) continue;
    if (extensions.contains(absl::AsciiStrToLower(entry.path().extension().string())) || IsShardIndex({entry.path()}) ||
        IsDistributed({entry.path()}))
      parts.insert(entry);
  }
  return parts;
}

}  // namespace

bool IsSafetensors(const Input& input) { return LooksLikeSafetensors(input.bytes.view()); }

bool IsShardIndex(const Input& input) {
  const fs::path& path = input.path;
  return IsFile(path) && absl::EndsWithIgnoreCase(path.string(), ".index.json");
}

bool IsDistributed(const Input& input) {
  const fs::path& path = input.path;
  return IsFile(path / ".metadata") || (path.filename() == ".metadata" && IsFile(path));
}

const Pickled& ReadFile(const fs::path& path, PickleStore& store) { return ReadBytes(Bytes::MapFile(path), store); }

const Pickled& ReadShards(const fs::path& index, PickleStore& store) {
  Pickled& all = store.Add({.kind = Kind::kDict, .text = kSortedKeys});
  for (const std::string& shard : ShardsOf(index)) {
    const Bytes bytes = MapBeside(index, shard);
    const auto* part = At(shard, [&] { return &ReadBytes(bytes, store); });
    all.entries.insert(all.entries.end(), part->entries.begin(), part->entries.end());
  }
  return all;
}

bool IsFolder(const Input& input) { return !PartsOf(input.path).empty(); }

const Pickled& ReadFolder(const fs::path& folder, PickleStore& store) {
  std::set<fs::path> parts = PartsOf(folder);
  for (const fs::path& part : std::set(parts)) {
    for (const std::string& shard : IsShardIndex({part}) ? ShardsOf(part) : std::set<std::string>())
      parts.erase(folder / shard);
  }
  Pickled& root = store.Add({.kind = Kind::kDict});
  for (const fs::path& part : parts) {
    const std::string name = part.filename();
    root.entries.emplace_back(&store.AddText(name.substr(0, name.find('.'))), At(name, [&] {
      return &(IsShardIndex({part})    ? ReadShards(part, store)
               : IsDistributed({part}) ? ReadDistributed(part, store)
                                       : ReadFile(part, store));
    }));
  }
  return root;
}

}  // namespace onnx_resume::torch
