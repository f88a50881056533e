#include "onnx_ext/proto/model_file.h"

#include <absl/container/flat_hash_map.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <sha1.h>

#include <array>
#include <list>

#include "base/folder.h"
#include "base/refusal.h"
#include "onnx_ext/proto/convert.h"
#include "onnx_ext/proto/data_files.h"
#include "onnx_ext/proto/hollow.h"

namespace onnx_resume {
namespace {

namespace fs = std::filesystem;

std::string Sha1Text(const Bytes& bytes) {
  std::array<char, SHA1_DIGEST_STRING_LENGTH> text{};
  SHA1Data(reinterpret_cast<const uint8_t*>(bytes.view().data()), bytes.size(), text.data());
  bytes.Release(bytes.view());
  return text.data();
}

struct MappedData {
  Bytes bytes;
  std::string sha1 = {};  // Once a tensor has asked for it.
};

Bytes ReadExternal(const fs::path& model, std::map<std::string, MappedData>& files, const onnx::TensorProto& proto,
                   uint64_t size) {
  std::map<std::string, std::string> entries = {{"offset", "0"}, {"length", absl::StrCat(size)}};
  for (const auto& entry : proto.external_data()) entries[entry.key()] = entry.value();
  const std::string& location = entries["location"];
  uint64_t offset = 0;
  uint64_t length = 0;
  if (!absl::SimpleAtoi(entries["offset"], &offset) || !absl::SimpleAtoi(entries["length"], &length))
    Refuse(Corrupt("the place of its data is not a number. Copy or export the file again."));
  if (!files.contains(location)) {
    const absl::StatusOr<Bytes> file = Attempt([&] { return MapBeside(model, location); });
    if (absl::IsNotFound(file.status()))
      Refuse(Invalid(file.status().message(), ". Keep the data file in the model's folder, under that name."));
    files[location] = {OrRefuse(file)};
  }
  auto& [bytes, sha1] = files[location];
  if (const std::string& expected = entries["checksum"]; !expected.empty()) {
    if (sha1.empty()) sha1 = Sha1Text(bytes);
    if (!absl::EqualsIgnoreCase(sha1, expected))
      Refuse(Corrupt("the checksum of its data file '", location, "' is wrong. Copy or save the files again."));
  }
  return bytes.Slice(offset, length == 0 ? size : length);
}

void AddEntry(onnx::StringStringEntryProto& entry, const std::string& key, const std::string& value) {
  entry.set_key(key);
  entry.set_value(value);
}

std::list<DataFile> WriteDataFiles(const Model& model, const OutputFile& file, const WriteOptions& options) {
  const auto initializers = InitializersOf(model);
  std::list<DataFile> files;
  uint64_t frozen_bytes = 0;
  uint64_t total = 0;
  for (const auto& [name, tensor] : initializers) {
    frozen_bytes += options.frozen.contains(name) && tensor->byte_size() >= kPageBytes ? tensor->byte_size() : 0;
    total += tensor->byte_size();
  }
  const bool shares = frozen_bytes > options.inline_limit;
  std::vector<DataFile::Entry> frozen;
  std::vector<DataFile::Entry> own;
  // In the order of the graphs, which is mostly that of the source.
  const auto add = [&](const Graph& graph) {
    for (const auto& [name, tensor] : graph.initializers) {
      if (tensor.byte_size() >= kPageBytes)
        (shares && options.frozen.contains(name) ? frozen : own).push_back({name, &tensor});
    }
  };
  add(model.graph);
  for (const Training& training : model.training) add(training.algorithm);
  if (shares) files.emplace_back(file, std::string(kFrozenStem), std::move(frozen), /*is_shared=*/true);
  if (total - (shares ? frozen_bytes : 0) > options.inline_limit)
    files.emplace_back(file, file.destination().filename(), std::move(own), /*is_shared=*/false);
  return files;
}

Checksums ToProtoBeside(const Model& model, const std::list<DataFile>& files, onnx::ModelProto& result) {
  Checksums checksums;
  absl::flat_hash_map<const Tensor*, std::pair<const DataFile*, const DataFile::Entry*>> places;
  for (const DataFile& file : files) {
    for (const DataFile::Entry& entry : file.entries()) places[entry.tensor] = {&file, &entry};
  }
  ToProto(model, result, [&](const Tensor& tensor, onnx::TensorProto& proto) {
    const auto place = places.find(&tensor);
    if (place == places.end()) {
      checksums[proto.name()] = ChecksumOf(proto.name(), tensor, [](std::string_view) {});
      return false;
    }
    const auto [file, entry] = place->second;
    checksums[proto.name()] = entry->checksum;
    proto.set_data_location(onnx::TensorProto::EXTERNAL);
    AddEntry(*proto.add_external_data(), "offset", absl::StrCat(entry->offset));
    AddEntry(*proto.add_external_data(), "length", absl::StrCat(tensor.byte_size()));
    AddEntry(*proto.add_external_data(), "location", file->name());
    return true;
  });
  return checksums;
}

Model ParseFile(const Bytes& bytes, const fs::path& path, bool copy_inline) {
  if (bytes.size() == 0) Refuse(Corrupt("the file is empty. Copy or export it again."));
  absl::StatusOr<std::string> hollow = Attempt([&] { return Hollowed(bytes.view()); });
  if (absl::IsInvalidArgument(hollow.status())) Refuse(hollow.status());
  bytes.Release(bytes.view());
  ArenaModel arena;
  onnx::ModelProto& proto = arena.proto();
  if (!hollow.ok() || !proto.ParseFromString(std::exchange(*hollow, {})) || !proto.has_graph() ||
      proto.opset_import().empty()) {
    Refuse(LooksLikeOnnx(bytes.view())
               ? Corrupt("the ONNX file is cut short or damaged. Copy or export it again.")
               : Invalid("this is not an ONNX file. If it is a checkpoint, make a run from it with "
                         "`onnx-resume export`."));
  }
  std::map<std::string, MappedData> files = {
      {std::string(kOwnFile), {copy_inline ? Bytes(std::string(bytes.view())) : bytes}}};
  return FromProto(std::move(proto), [&](const onnx::TensorProto& tensor, uint64_t size) {
    return ReadExternal(path, files, tensor, size);
  });
}

}  // namespace

bool LooksLikeOnnx(std::string_view bytes) {
  // Field 1, ir_version, is a small number.
  return bytes.size() > 2 && bytes[0] == '\x08' && bytes[1] > 0 && bytes[1] < 64;
}

Model ReadModel(const fs::path& path, bool copy_inline) {
  const Bytes bytes = Bytes::MapFile(path);
  return At(path.string(), [&] { return ParseFile(bytes, path, copy_inline); });
}

std::optional<ModelOutline> OutlineOfFile(const Bytes& bytes, std::string_view counter) {
  ArenaModel arena;
  onnx::ModelProto& proto = arena.proto();
  const auto hollow = Attempt([&] { return Hollowed(bytes.view()); });
  if (!hollow.ok() || !proto.ParseFromString(*hollow) || proto.opset_import().empty()) return std::nullopt;
  ModelOutline outline{.producer = proto.producer_name(), .has_training = !proto.training_info().empty()};
  for (const auto& entry : proto.metadata_props()) outline.metadata[entry.key()] = entry.value();
  for (const auto& training : proto.training_info()) {
    for (const onnx::TensorProto& tensor : training.algorithm().initializer()) {
      if (tensor.name() != counter) continue;
      tensor.raw_data().copy(reinterpret_cast<char*>(&outline.count), sizeof(outline.count));
      if (!tensor.int64_data().empty()) outline.count = tensor.int64_data(0);
    }
  }
  return outline;
}

std::string WriteModel(const Model& model, const fs::path& given, const WriteOptions& options) {
  OutputFile file = OutputFile::Create(given);
  const fs::path& path = file.destination();
  std::list<DataFile> data_files = WriteDataFiles(model, file, options);
  ArenaModel arena;
  onnx::ModelProto& proto = arena.proto();
  const Checksums checksums = ToProtoBeside(model, data_files, proto);
  if (options.metadata) {
    proto.clear_metadata_props();
    for (const auto& [key, value] : options.metadata(checksums)) AddEntry(*proto.add_metadata_props(), key, value);
  }
  std::string bytes;
  if (!proto.SerializeToString(&bytes))
    Refuse(Unsupported("the graph, without its tensors, exceeds ONNX's limit of 2 GB"));
  file.Write(bytes);
  file.Sync();
  if (options.confirm) options.confirm();

  auto lock = std::make_unique<FolderLock>(path);
  std::set<std::string> outdated = DataFilesOf(path);
  std::string written = given;
  for (DataFile& data : data_files) {
    while (!data.Place(*lock)) {
      lock.reset();
      data.Write();
      lock = std::make_unique<FolderLock>(path);
    }
    outdated.erase(data.name());
    absl::StrAppend(&written, " and ", (path.parent_path() / data.name()).string());
  }
  if (options.before_rename) options.before_rename(*lock, bytes);
  file.Rename(*lock, path.filename());
  RemoveUnused(*lock, std::move(outdated));
  return written;
}

}  // namespace onnx_resume
