#include "onnx_ext/proto/model_file.h"

#include <absl/strings/numbers.h>
#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include <algorithm>
#include <climits>

#include "onnx_ext/proto/convert.h"
#include "optimizers/support/output_file.h"
#include "optimizers/support/refusal.h"

namespace onnx_resume {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kPageBytes = 4096;
constexpr size_t kHashDigits = 16;
constexpr std::string_view kDataSuffix = ".data";

Bytes ReadExternal(const fs::path& folder, std::map<std::string, Bytes>& files, const onnx::TensorProto& proto,
                   uint64_t size) {
  std::map<std::string, std::string> entries = {{"offset", "0"}};
  for (const auto& entry : proto.external_data()) entries[entry.key()] = entry.value();
  const std::string& location = entries["location"];
  const fs::path relative = fs::path(location).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") {
    Refuse(Invalid("its data is at '", location,
                   "', outside the model's folder. Save the model with its data beside it."));
  }
  uint64_t offset = 0;
  if (!absl::SimpleAtoi(entries["offset"], &offset)) Refuse(Corrupt("the offset of its data is not a number"));
  if (!files.contains(location)) {
    const absl::StatusOr<Bytes> file = Bytes::MapFile(folder / relative);
    if (!file.ok()) Refuse(Invalid(file.status().message(), ". Keep the data file beside the model, under that name."));
    files[location] = *file;
  }
  return OrRefuse(files[location].Slice(offset, size));
}

void AddEntry(onnx::TensorProto& proto, const char* key, const std::string& value) {
  onnx::StringStringEntryProto& entry = *proto.add_external_data();
  entry.set_key(key);
  entry.set_value(value);
}

// Returns the name of the data file.
std::string WriteExternalData(const Model& model, const fs::path& path, onnx::ModelProto& proto) {
  OutputFile data = OrRefuse(OutputFile::Create(path.string() + std::string(kDataSuffix)));
  XXH3_state_t hash;
  XXH3_64bits_reset(&hash);
  const auto write = [&](std::string_view chunk) {
    XXH3_64bits_update(&hash, chunk.data(), chunk.size());
    return data.Write(chunk);
  };
  std::vector<onnx::TensorProto*> placed;
  // Moving a message keeps its repeated fields where they are, so the pointers stay valid.
  proto = ToProto(model, [&](const Tensor& tensor, onnx::TensorProto& initializer) {
    if (tensor.byte_size() < kPageBytes) return false;
    OrRefuse(write(std::string((kPageBytes - data.size() % kPageBytes) % kPageBytes, '\0')));
    initializer.set_data_location(onnx::TensorProto::EXTERNAL);
    AddEntry(initializer, "offset", absl::StrCat(data.size()));
    AddEntry(initializer, "length", absl::StrCat(tensor.byte_size()));
    OrRefuse(tensor.ForEachChunk(write));
    placed.push_back(&initializer);
    return true;
  });
  std::string name =
      absl::StrCat(path.filename().string(), ".", absl::Hex(XXH3_64bits_digest(&hash), absl::kZeroPad16), kDataSuffix);
  for (onnx::TensorProto* initializer : placed) AddEntry(*initializer, "location", name);
  OrRefuse(data.CommitAs(path.parent_path() / name));
  return name;
}

void RemoveEarlierData(const fs::path& path, const std::string& current) {
  const std::string prefix = path.filename().string() + ".";
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(fs::absolute(path).parent_path(), ignored)) {
    const std::string name = entry.path().filename().string();
    const bool ours = name.size() == prefix.size() + kHashDigits + kDataSuffix.size() && name.starts_with(prefix) &&
                      name.ends_with(kDataSuffix) &&
                      name.find_first_not_of("0123456789abcdef", prefix.size()) == prefix.size() + kHashDigits;
    if (ours && name != current) fs::remove(entry.path(), ignored);
  }
}

}  // namespace

bool LooksLikeOnnx(std::string_view bytes) {
  // Field 1, ir_version, is a small number.
  return bytes.size() > 2 && bytes[0] == '\x08' && bytes[1] > 0 && bytes[1] < 64;
}

absl::StatusOr<Model> ReadModel(const fs::path& path) {
  ASSIGN_OR_RETURN(const Bytes bytes, Bytes::MapFile(path));
  return Within(path.string(), Catching([&] {
                  if (bytes.size() == 0) Refuse(Corrupt("the file is empty. Copy or export it again."));
                  onnx::ModelProto proto;
                  if (bytes.size() > INT_MAX || !proto.ParseFromString(bytes.view()) || !proto.has_graph() ||
                      proto.opset_import().empty()) {
                    Refuse(LooksLikeOnnx(bytes.view())
                               ? Corrupt("the ONNX file is cut short or damaged. Copy or export it again.")
                               : Invalid("this is not an ONNX file. If it is a checkpoint, make a run from it with "
                                         "`onnx-resume export`."));
                  }
                  std::map<std::string, Bytes> files;
                  return FromProto(std::move(proto), [&](const onnx::TensorProto& tensor, uint64_t size) {
                    return ReadExternal(path.parent_path(), files, tensor, size);
                  });
                }));
}

absl::Status WriteModel(const Model& model, const fs::path& path, uint64_t inline_limit) {
  return Catching([&] {
    OutputFile file = OrRefuse(OutputFile::Create(path));
    uint64_t total = 0;
    for (const auto& [name, tensor] : InitializersOf(model)) total += tensor->byte_size();
    onnx::ModelProto proto;
    std::string data_name;
    if (total > inline_limit) {
      data_name = WriteExternalData(model, path, proto);
    } else {
      proto = ToProto(model);
    }
    std::string bytes;
    if (!proto.SerializeToString(&bytes))
      Refuse(Unsupported("the graph, without its tensors, exceeds ONNX's limit of 2 GB"));
    OrRefuse(file.Write(bytes));
    OrRefuse(file.Commit());
    RemoveEarlierData(path, data_name);
  });
}

}  // namespace onnx_resume
