#include "converters/containers/bundle.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_format.h>
#include <crc32c/crc32c.h>
#include <google/protobuf/io/coded_stream.h>
#include <snappy.h>

#include <bit>
#include <cstring>
#include <map>

#include "base/folder.h"
#include "base/limits.h"
#include "base/refusal.h"
#include "tensorflow.pb.h"

namespace onnx_resume {
namespace {

namespace fs = std::filesystem;

using Table = std::map<std::string, std::string>;

constexpr size_t kFooterBytes = 48;
constexpr std::string_view kTableMagic = "\x57\xfb\x80\x8b\x24\x75\x47\xdb";
constexpr size_t kMaxBlockBytes = size_t{64} << 20;
constexpr size_t kMaxKeyBytes = 4096;
constexpr const char* kObjectGraphKey = "_CHECKPOINTABLE_OBJECT_GRAPH";

absl::Status DamagedBundle(std::string_view what) {
  return Corrupt(what, " is cut short or damaged. Copy or save the checkpoint again.");
}

[[noreturn]] void RefuseDamaged(std::string_view what) { Refuse(DamagedBundle(what)); }

uint32_t Masked(uint32_t crc) { return std::rotr(crc, 15) + 0xa282ead8U; }

// A fuzzer would never get past a checksum.
bool Matches([[maybe_unused]] uint32_t crc, [[maybe_unused]] uint32_t stored) {
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
  return true;
#else
  return Masked(crc) == stored;
#endif
}

class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : rest_(bytes) {}

  bool done() const { return rest_.empty(); }

  std::string_view Take(uint64_t count) {
    if (count > rest_.size()) RefuseDamaged("the bundle");
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  uint64_t Varint() {
    google::protobuf::io::CodedInputStream stream(reinterpret_cast<const uint8_t*>(rest_.data()),
                                                  static_cast<int>(std::min<size_t>(rest_.size(), INT_MAX)));
    uint64_t value = 0;
    if (!stream.ReadVarint64(&value)) RefuseDamaged("the bundle");
    Take(stream.CurrentPosition());
    return value;
  }

  uint32_t Fixed32() {
    uint32_t value = 0;
    std::memcpy(&value, Take(4).data(), 4);
    return value;
  }

 private:
  std::string_view rest_;
};

// The index is a LevelDB table: blocks of keys that share prefixes, each followed by a compression byte and a checksum.
void ReadBlock(std::string_view file, Cursor& handle, Table& entries, size_t& bytes_read) {
  Cursor cursor(file);
  cursor.Take(handle.Varint());
  std::string block(cursor.Take(handle.Varint()));
  const std::string_view compression = cursor.Take(1);
  if (!Matches(crc32c::Crc32c(absl::StrCat(block, compression)), cursor.Fixed32())) RefuseDamaged("the bundle's index");
  if (compression[0] != 0) {
    const std::string compressed = std::exchange(block, "");
    size_t size = 0;
    if (!snappy::GetUncompressedLength(compressed.data(), compressed.size(), &size) || size > kMaxBlockBytes ||
        !snappy::Uncompress(compressed.data(), compressed.size(), &block)) {
      RefuseDamaged("the bundle's index");
    }
  }
  if (block.size() < 4 || (bytes_read += block.size()) > kMaxBlockBytes) RefuseDamaged("the bundle's index");
  const uint64_t trailer = 4 + 4 * uint64_t{Cursor(std::string_view(block).substr(block.size() - 4)).Fixed32()};
  if (trailer > block.size()) RefuseDamaged("the bundle's index");
  std::string key;
  for (Cursor records(std::string_view(block).substr(0, block.size() - trailer)); !records.done();) {
    key = key.substr(0, records.Varint());
    const uint64_t added = records.Varint();
    const uint64_t value_size = records.Varint();
    key += records.Take(added);
    entries[key] = records.Take(value_size);
    if (key.size() > kMaxKeyBytes || (bytes_read += key.size()) > kMaxBlockBytes) RefuseDamaged("the bundle's index");
    if (entries.size() > limits::kEntries)
      Refuse(Invalid("the bundle has more than ", limits::kEntries, " entries, which is the limit."));
  }
}

Table ReadTable(std::string_view file) {
  if (file.size() < kFooterBytes || !file.ends_with(kTableMagic)) RefuseDamaged("the bundle's index");
  Cursor footer(file.substr(file.size() - kFooterBytes));
  footer.Varint();  // The block of metadata, which is empty.
  footer.Varint();
  Table blocks;
  size_t bytes_read = 0;
  ReadBlock(file, footer, blocks, bytes_read);
  Table entries;
  for (const auto& [last_key, place] : blocks) {
    Cursor handle(place);
    ReadBlock(file, handle, entries, bytes_read);
  }
  return entries;
}

template <typename Message>
Message Parse(std::string_view bytes, std::string_view what) {
  Message message;
  if (!message.ParseFromString(bytes)) RefuseDamaged(what);
  return message;
}

class Bundle {
 public:
  explicit Bundle(const OpenBundleFile& open)
      : open_(open),
        entries_(ReadTable(open(".index").view())),
        header_(Parse<tensorflow::BundleHeader>(entries_[""], "the bundle's header")) {
    if (header_.endianness() != 0)
      Refuse(Unsupported("the bundle is big-endian. Save it again on a little-endian machine."));
  }

  tensorflow::ObjectGraph ObjectGraph() {
    const tensorflow::BundleEntry entry = Entry(kObjectGraphKey);
    const Bytes data = Data(entry);
    Cursor cursor(data.view());
    const uint64_t size = cursor.Varint();
    // The checksum covers the length as four bytes, a checksum of that, and the text.
    const std::array<uint32_t, 2> prefix = {static_cast<uint32_t>(size), cursor.Fixed32()};
    const std::string_view text = cursor.Take(size);
    const uint32_t crc = crc32c::Extend(crc32c::Crc32c(reinterpret_cast<const char*>(prefix.data()), sizeof(prefix)),
                                        reinterpret_cast<const uint8_t*>(text.data()), text.size());
    if (size > kMaxBlockBytes || !Matches(crc, entry.masked_crc32c())) RefuseDamaged("the bundle's object graph");
    return Parse<tensorflow::ObjectGraph>(text, "the bundle's object graph");
  }

  std::optional<Tensor> Read(const std::string& key) {
    const tensorflow::BundleEntry entry = Entry(key);
    if (entry.slices_size() > 0)
      Refuse(Unsupported(key, " is stored in slices. Save the checkpoint without a partitioner or a sharding policy."));
    if (DTypeFromTensorFlow(entry.dtype()) == DType::kUnknown) return std::nullopt;
    Shape shape;
    for (const auto& dimension : entry.shape().dimensions()) shape.push_back(dimension.size());
    const auto checksum = [crc = uint32_t{0}](std::string_view part) mutable {
      return Masked(crc = crc32c::Extend(crc, reinterpret_cast<const uint8_t*>(part.data()), part.size()));
    };
    const Bytes data = Data(entry).Expecting(entry.masked_crc32c(), checksum, DamagedBundle("the tensor " + key));
    return At(key, [&] { return Tensor::View(DTypeFromTensorFlow(entry.dtype()), shape, data); });
  }

  std::vector<NamedTensor> ReadAll() {
    std::vector<NamedTensor> tensors;
    for (const auto& [key, entry] : entries_) {
      // The key of a slice begins with a zero.
      if (key.empty() || key[0] == '\0') continue;
      if (const std::optional<Tensor> tensor = Read(key)) tensors.push_back({key, *tensor});
    }
    return tensors;
  }

 private:
  tensorflow::BundleEntry Entry(const std::string& key) const {
    if (!entries_.contains(key)) RefuseDamaged("the bundle, which lacks " + key + ",");
    return Parse<tensorflow::BundleEntry>(entries_.at(key), "the bundle's index");
  }

  Bytes Data(const tensorflow::BundleEntry& entry) {
    if (!shards_.contains(entry.shard())) {
      shards_[entry.shard()] = open_(absl::StrFormat(".data-%05d-of-%05d", entry.shard(), header_.shard_count()));
    }
    return shards_[entry.shard()].Slice(entry.offset(), entry.size());
  }

  const OpenBundleFile& open_;
  Table entries_;
  tensorflow::BundleHeader header_;
  std::map<int, Bytes> shards_;
};

}  // namespace

DType DTypeFromTensorFlow(int tensorflow_type) {
  static const std::map<int, DType> types = {{1, DType::kFloat32},  {2, DType::kFloat64}, {3, DType::kInt32},
                                             {4, DType::kUint8},    {5, DType::kInt16},   {6, DType::kInt8},
                                             {9, DType::kInt64},    {10, DType::kBool},   {14, DType::kBFloat16},
                                             {19, DType::kFloat16}, {22, DType::kUint32}, {23, DType::kUint64}};
  return types.contains(tensorflow_type) ? types.at(tensorflow_type) : DType::kUnknown;
}

std::optional<fs::path> BundlePrefix(const fs::path& path) {
  if (IsFile(path.string() + ".index")) return path;
  if (const std::string extension = path.extension();
      IsFile(path) && (extension == ".index" || extension == ".meta" || extension.starts_with(".data-"))) {
    return fs::path(path).replace_extension();
  }
  const fs::path pointer = IsFile(path) ? path : path / "checkpoint";
  constexpr std::string_view kField = "model_checkpoint_path: \"";
  if (const Bytes text = MapIfFile(pointer); text.view().starts_with(kField)) {
    const std::string_view rest = text.view().substr(kField.size());
    std::string newest;
    absl::CUnescape(rest.substr(0, rest.find('"')), &newest);
    // The path may be that of the machine which wrote it.
    return pointer.parent_path() / newest.substr(newest.find_last_of("/\\") + 1);
  }
  std::vector<fs::path> indexes;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(path, ignored)) {
    if (entry.path().extension() == ".index") indexes.push_back(entry.path());
  }
  if (indexes.size() != 1) return std::nullopt;
  return indexes[0].replace_extension();
}

bool HasObjectGraph(const Bytes& index) { return ReadTable(index.view()).contains(kObjectGraphKey); }

std::vector<NamedTensor> ReadVariables(const OpenBundleFile& open) { return Bundle(open).ReadAll(); }

std::vector<TrackedObject> ReadBundle(const OpenBundleFile& open) {
  Bundle bundle(open);
  const tensorflow::ObjectGraph graph = bundle.ObjectGraph();
  const auto checked = [&](int id) {
    if (id < 0 || id >= graph.objects_size()) RefuseDamaged("the bundle's object graph");
    return static_cast<size_t>(id);
  };
  checked(0);
  std::vector<TrackedObject> objects;
  for (const auto& stored : graph.objects()) {
    TrackedObject& object = objects.emplace_back();
    for (const auto& child : stored.children()) object.children.emplace_back(child.name(), checked(child.id()));
    for (const auto& slot : stored.slots())
      object.slots.push_back({checked(slot.variable_id()), slot.name(), checked(slot.slot_id())});
    for (const auto& attribute : stored.attributes()) {
      if (attribute.name() != "VARIABLE_VALUE") continue;
      object.value = bundle.Read(attribute.key());
      object.full_name = attribute.full_name();
    }
  }
  return objects;
}

std::string ReadKerasMetadata(const Bytes& bytes) {
  const auto metadata = Parse<tensorflow::KerasMetadata>(bytes.view(), "keras_metadata.pb");
  for (const auto& object : metadata.objects()) {
    if (object.path() == "root") return object.json();
  }
  RefuseDamaged("keras_metadata.pb");
}

std::string ReadOldKerasMetadata(const Bytes& saved_model) {
  const auto model = Parse<tensorflow::SavedModel>(saved_model.view(), "saved_model.pb");
  if (model.metas().empty() || model.metas(0).objects().objects().empty()) return "";
  return model.metas(0).objects().objects(0).of_user().json();
}

}  // namespace onnx_resume
