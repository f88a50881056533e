#include "onnx_ext/proto/model_file.h"

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <sha1.h>

#include <array>
#include <set>

#include "base/folder.h"
#include "base/refusal.h"
#include "onnx_ext/proto/convert.h"
#include "onnx_ext/proto/hollow.h"

namespace onnx_resume {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kPageBytes = 4096;
constexpr size_t kHashDigits = 16;
constexpr std::string_view kDataSuffix = ".data";

std::string Sha1Text(const Bytes& bytes) {
  std::array<char, SHA1_DIGEST_STRING_LENGTH> text{};
  SHA1Data(reinterpret_cast<const uint8_t*>(bytes.view().data()), bytes.size(), text.data());
  bytes.Release(bytes.view());
  return text.data();
}

struct DataFile {
  Bytes bytes;
  std::string sha1 = {};  // Once a tensor has asked for it.
};

Bytes ReadExternal(const fs::path& model, std::map<std::string, DataFile>& files, const onnx::TensorProto& proto,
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
      Refuse(Invalid(file.status().message(), ". Keep the data file beside the model, under that name."));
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

// Each tensor passes once: into its checksum and, if it is large, into the data file.
class TensorWriter {
 public:
  TensorWriter(const OutputFile& model, bool external) : model_name_(model.destination().filename()) {
    if (external) data_.emplace(model.Companion());
  }

  bool Write(const Tensor& tensor, onnx::TensorProto& proto) {
    OutputFile* file = data_ && tensor.byte_size() >= kPageBytes ? &*data_ : nullptr;
    if (file) {
      file->Write(std::string((kPageBytes - file->size() % kPageBytes) % kPageBytes, '\0'));
      proto.set_data_location(onnx::TensorProto::EXTERNAL);
      AddEntry(*proto.add_external_data(), "offset", absl::StrCat(file->size()));
      AddEntry(*proto.add_external_data(), "length", absl::StrCat(tensor.byte_size()));
      placed_.push_back(&proto);
    }
    const RunningChecksum checksum = Xxh3();
    const absl::Status status = Attempt([&] {
      tensor.ForEachChunk([&](std::string_view chunk) {
        checksum(chunk);
        if (file) file->Write(chunk);
      });
    });
    OrRefuse(absl::IsDataLoss(status) ? Within("the tensor '" + proto.name() + "'", status) : status);
    checksums_[proto.name()] = checksum({});
    if (file) content_(absl::StrCat(file->size(), " ", checksum({}), " "));
    return file != nullptr;
  }

  const Checksums& checksums() const { return checksums_; }

  // Moving a message keeps its repeated fields where they are, so the pointers are still valid.
  void Finish() {
    if (!data_) return;
    name_ = absl::StrCat(model_name_, ".", absl::Hex(content_({}), absl::kZeroPad16), kDataSuffix);
    for (onnx::TensorProto* proto : placed_) AddEntry(*proto->add_external_data(), "location", name_);
    data_->Sync();
  }

  void Rename(const FolderLock& lock) {
    if (data_) data_->Rename(lock, name_);
  }
  const std::string& name() const { return name_; }

 private:
  std::string model_name_;
  std::optional<OutputFile> data_;
  std::string name_;
  std::vector<onnx::TensorProto*> placed_;
  Checksums checksums_;
  RunningChecksum content_ = Xxh3();
};

// The data files of earlier or interrupted saves. One stays if a model in the folder names it, as a renamed run does.
void RemoveUnusedData(const FolderLock& lock, const std::string& model_name, const std::string& current) {
  const std::string prefix = model_name + ".";
  std::set<std::string> unused;
  std::vector<fs::path> others;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(lock.folder(), ignored)) {
    const std::string name = entry.path().filename();
    const bool ours = name.size() == prefix.size() + kHashDigits + kDataSuffix.size() && name.starts_with(prefix) &&
                      name.ends_with(kDataSuffix) &&
                      name.find_first_not_of("0123456789abcdef", prefix.size()) == prefix.size() + kHashDigits;
    if (ours && name != current) unused.insert(name);
    if (!ours && IsFile(entry)) others.push_back(entry);
  }
  for (auto other = others.begin(); other != others.end() && !unused.empty(); ++other) {
    // The run is saved by now, so a file of another user's, which we may not read, is no failure.
    const Bytes bytes = Catching([&] { return Bytes::MapFile(*other); }).value_or(Bytes());
    if (!LooksLikeOnnx(bytes.view())) continue;
    const std::string model = Attempt([&] { return Hollowed(bytes.view()); }).value_or("");
    std::erase_if(unused, [&](const std::string& name) { return model.find(name) != std::string::npos; });
  }
  for (const std::string& name : unused) fs::remove(lock.folder() / name, ignored);
}

Model ParseFile(const Bytes& bytes, const fs::path& path, bool copy_inline) {
  if (bytes.size() == 0) Refuse(Corrupt("the file is empty. Copy or export it again."));
  absl::StatusOr<std::string> hollow = Attempt([&] { return Hollowed(bytes.view()); });
  if (absl::IsInvalidArgument(hollow.status())) Refuse(hollow.status());
  bytes.Release(bytes.view());
  onnx::ModelProto proto;
  if (!hollow.ok() || !proto.ParseFromString(std::exchange(*hollow, {})) || !proto.has_graph() ||
      proto.opset_import().empty()) {
    Refuse(LooksLikeOnnx(bytes.view())
               ? Corrupt("the ONNX file is cut short or damaged. Copy or export it again.")
               : Invalid("this is not an ONNX file. If it is a checkpoint, make a run from it with "
                         "`onnx-resume export`."));
  }
  std::map<std::string, DataFile> files = {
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
  onnx::ModelProto proto;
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
  uint64_t total = 0;
  for (const auto& [name, tensor] : InitializersOf(model)) total += tensor->byte_size();
  TensorWriter tensors(file, total > options.inline_limit);
  onnx::ModelProto proto =
      ToProto(model, [&](const Tensor& tensor, onnx::TensorProto& place) { return tensors.Write(tensor, place); });
  tensors.Finish();
  if (options.metadata) {
    proto.clear_metadata_props();
    for (const auto& [key, value] : options.metadata(tensors.checksums()))
      AddEntry(*proto.add_metadata_props(), key, value);
  }
  std::string bytes;
  if (!proto.SerializeToString(&bytes))
    Refuse(Unsupported("the graph, without its tensors, exceeds ONNX's limit of 2 GB"));
  file.Write(bytes);
  file.Sync();

  const FolderLock lock(path);
  tensors.Rename(lock);
  if (options.before_rename) options.before_rename(lock, bytes);
  file.Rename(lock, path.filename());
  RemoveUnusedData(lock, path.filename(), tensors.name());
  return given.string() + (tensors.name().empty() ? "" : " and " + (path.parent_path() / tensors.name()).string());
}

}  // namespace onnx_resume
