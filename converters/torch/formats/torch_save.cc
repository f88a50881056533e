#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "base/refusal.h"
#include "converters/containers/archive.h"
#include "converters/torch/formats/formats.h"

namespace onnx_resume::torch {
namespace {

using Kind = Pickled::Kind;

struct Storages {
  explicit Storages(const Bytes& file) : expansion(file.size()) {}

  absl::flat_hash_map<std::string, Bytes> by_key;
  // Views may repeat an element or overlap, and a run holds each in full. Equal ones are one tied tensor.
  limits::Expansion expansion;
  absl::flat_hash_set<std::pair<const void*, Shape>> views;
};

constexpr std::array<std::pair<std::string_view, DType>, 10> kStorageClasses = {{
    {"torch.FloatStorage", DType::kFloat32},
    {"torch.DoubleStorage", DType::kFloat64},
    {"torch.HalfStorage", DType::kFloat16},
    {"torch.BFloat16Storage", DType::kBFloat16},
    {"torch.LongStorage", DType::kInt64},
    {"torch.IntStorage", DType::kInt32},
    {"torch.ShortStorage", DType::kInt16},
    {"torch.CharStorage", DType::kInt8},
    {"torch.ByteStorage", DType::kUint8},
    {"torch.BoolStorage", DType::kBool},
}};

// A persistent id is ("storage", its class, its key, its device, its length).
DType StorageType(const Pickled& id) {
  const std::string_view name = id.Item(0).Item(1).text;
  for (const auto& [storage, dtype] : kStorageClasses) {
    if (name.ends_with(storage.substr(storage.find('.')))) return dtype;
  }
  return DType::kUnknown;
}

std::string StorageKey(const Pickled& id) { return id.Item(0).Item(2).KeyText(); }

// The arguments are the storage, the offset, the shape and the strides; and in the third version, later, the type.
std::optional<Tensor> RebuildTensor(const Pickled& call, Storages& storages) {
  const DType dtype = call.text.ends_with("v3") ? DTypeFromName(absl::StripPrefix(call.Item(6).text, "torch."))
                                                : StorageType(call.Item(0));
  if (dtype == DType::kUnknown) return std::nullopt;
  const auto storage = storages.by_key.find(StorageKey(call.Item(0)));
  if (storage == storages.by_key.end())
    Refuse(Corrupt("the data of a tensor is missing. Copy or save the file again."));
  const Bytes& bytes = storage->second;
  const auto offset = std::min<uint64_t>(call.Item(1).integer, bytes.size()) * SizeOf(dtype);
  const Shape shape = call.Item(2).Integers();
  const Bytes rest = bytes.Slice(offset, shape.empty() ? SizeOf(dtype) : bytes.size() - std::min(offset, bytes.size()));
  Tensor tensor = Tensor::View(dtype, shape, rest, call.Item(3).Integers());
  if (storages.views.emplace(tensor.address(), shape).second)
    storages.expansion.Take(static_cast<double>(tensor.byte_size()));
  // A view may owe a negation, which its last argument then names.
  const bool negates = call.items.size() > 6 && (*call.items.back())["neg"].integer != 0;
  return negates ? tensor.Affine(-1, 0) : std::move(tensor);
}

// A tensor with attributes, such as an nn.Buffer. The arguments are a function, a class, and that function's own.
void UnwrapPlainTensor(Pickled& call) {
  if (call.items.size() < 3 ||
      (call.Item(1).text != "torch.Tensor" && !call.Item(1).text.starts_with("torch.nn.parameter.")))
    return;
  call = {.kind = Kind::kCall, .text = call.Item(0).text, .items = call.Item(2).items};
}

// The arguments are a type, such as dtype("f8"), and the bytes.
void ReviseNumPyScalar(Pickled& call) {
  const std::string_view code = call.Item(0).Item(0).text;
  static const std::map<std::string_view, DType> types = {{"f8", DType::kFloat64},
                                                          {"f4", DType::kFloat32},
                                                          {"i8", DType::kInt64},
                                                          {"i4", DType::kInt32},
                                                          {"b1", DType::kBool}};
  if (!types.contains(code)) return;
  const auto scalar = Attempt([&] { return Tensor::View(types.at(code), {}, Bytes::Borrow(call.Item(1).text)); });
  if (scalar.ok())
    call = {.kind = IsFloat(scalar->dtype()) ? Kind::kFloat
                    : code == "b1"           ? Kind::kBool
                                             : Kind::kInt,
            .integer = scalar->ToInts()[0],
            .number = scalar->Item()};
}

void Revise(Pickled& object, Storages& storages) {
  if (!object.is(Kind::kCall)) return;
  if (object.text.starts_with("torch._tensor._rebuild_from_type")) UnwrapPlainTensor(object);
  const std::string_view name = object.text;
  if (name == "torch._utils._rebuild_tensor" || name.starts_with("torch._utils._rebuild_tensor_v")) {
    if (auto tensor = RebuildTensor(object, storages))
      object = {.kind = Kind::kTensor, .tensor = std::make_shared<Tensor>(*std::move(tensor))};
  } else if (name.starts_with("torch._utils._rebuild_parameter") ||
             name == "torch._utils._rebuild_device_tensor_from_cpu_tensor") {
    if (const Pickled& inner = object.Item(0); inner.tensor) object = {.kind = Kind::kTensor, .tensor = inner.tensor};
  } else if (name.starts_with("numpy.") && name.ends_with("multiarray.scalar")) {
    ReviseNumPyScalar(object);
  }
}

// Zipping an unzipped file again may add folders around it.
std::optional<std::string_view> FolderOfPickle(std::string_view name) {
  if (absl::ConsumeSuffix(&name, "data.pkl") && (name.empty() || name.ends_with('/'))) return name;
  return std::nullopt;
}

[[noreturn]] void RefuseForeign() {
  Refuse(Corrupt("it is cut short, or torch.save did not write it. Copy or save the file again."));
}

[[noreturn]] void RefuseBigEndian() {
  Refuse(Unsupported("a big-endian machine wrote it. Load and save it on a little-endian one."));
}

const Pickled& ReadZipFormat(const Bytes& bytes, PickleStore& store) {
  Members members = ReadZip(bytes, [](std::string_view, uint64_t) { return MemberUse::kLazily; });
  const auto pickle =
      std::ranges::find_if(members, [](const auto& each) { return FolderOfPickle(each.first).has_value(); });
  if (pickle == members.end()) RefuseForeign();
  pickle->second.Verify();
  const std::string top(FolderOfPickle(pickle->first).value_or(""));
  if (members.contains(top + "constants.pkl")) {
    Refuse(
        Invalid("this is a TorchScript archive, which has no optimizer. Save the state_dict of the model and of the "
                "optimizer with torch.save."));
  }
  if (members[top + "byteorder"].view() == "big") RefuseBigEndian();
  Storages storages(bytes);
  for (const std::string folder = top + "data/"; auto& [name, content] : members) {
    if (name.starts_with(folder)) storages.by_key[name.substr(name.rfind('/') + 1)] = std::move(content);
  }
  size_t position = 0;
  return store.Read(pickle->second, position, [&](Pickled& object) { Revise(object, storages); });
}

// Pickles of a magic number, a version, facts of the system, the object and the keys of the storages; then those.
const Pickled& ReadOldFormat(const Bytes& bytes, PickleStore& store) {
  size_t position = 0;
  store.Read(bytes, position);
  store.Read(bytes, position);
  if (store.Read(bytes, position)["little_endian"].integer == 0) RefuseBigEndian();
  std::vector<Pickled*> records;
  std::map<std::string, DType> types;
  const Pickled& root = store.Read(bytes, position, [&](Pickled& object) {
    if (object.is(Kind::kCall)) records.push_back(&object);
    if (object.is(Kind::kPersistentId) && object.Item(0).Item(0).text == "storage")
      types[StorageKey(object)] = StorageType(object);
  });
  Storages storages(bytes);
  for (const Pickled* key : store.Read(bytes, position).items) {
    const size_t width = SizeOf(types[key->KeyText()]);
    if (width == 0) Refuse(Unsupported("it has a tensor that is not numeric. Save it again in torch's zip format."));
    uint64_t count = 0;
    std::memcpy(&count, bytes.Slice(position, sizeof(count)).view().data(), sizeof(count));
    const Bytes& content = storages.by_key[key->KeyText()] =
        bytes.Slice(position + sizeof(count), std::min<uint64_t>(count, bytes.size()) * width);
    position += sizeof(count) + content.size();
  }
  for (Pickled* record : records) Revise(*record, storages);
  return root;
}

}  // namespace

std::string_view StorageClassOf(DType dtype) {
  const auto* found = std::ranges::find(kStorageClasses, dtype, [](const auto& entry) { return entry.second; });
  return found == kStorageClasses.end() ? "" : found->first;
}

bool IsZip(const Input& input) {
  const Bytes& bytes = input.bytes;
  // torch.save writes the pickle first, which spares a look at the directory.
  constexpr size_t kFirstName = 30;
  if (!LooksLikeZip(bytes.view())) return false;
  if (bytes.view().substr(0, kFirstName + 64).find("/data.pkl") != std::string_view::npos) return true;
  bool found = false;
  const auto note = [&](std::string_view name, uint64_t) {
    found |= FolderOfPickle(name).has_value();
    return MemberUse::kNot;
  };
  return Attempt([&] { ReadZip(bytes, note); }).ok() && found;
}

bool IsOldFile(const Input& input) {
  const std::string_view bytes = input.bytes.view();
  return LooksLikePickle(bytes) &&
         bytes.substr(0, 32).find("\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") != std::string_view::npos;
}

const Pickled& ReadTorchSave(const Bytes& bytes, PickleStore& store) {
  if (IsOldFile({.bytes = bytes})) return ReadOldFormat(bytes, store);
  if (!LooksLikeZip(bytes.view())) RefuseForeign();
  return ReadZipFormat(bytes, store);
}

}  // namespace onnx_resume::torch
