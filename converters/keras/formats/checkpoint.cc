#include "converters/keras/formats/checkpoint.h"

#include <algorithm>

#include "base/folder.h"
#include "base/refusal.h"
#include "converters/containers/pickle.h"
#include "converters/keras/formats/readers.h"

namespace onnx_resume::keras {
namespace {

namespace fs = std::filesystem;

Checkpoint ReadZipBytes(const Bytes& bytes) {
  constexpr uint64_t kLargestReadAtOnce = uint64_t{32} << 20;
  const Members members = ReadZip(bytes, [](std::string_view name, uint64_t size) {
    if (!IsKerasMember(name)) return MemberUse::kNot;
    return name.ends_with(".h5") && size > kLargestReadAtOnce ? MemberUse::kLazily : MemberUse::kVerified;
  });
  return ReadKerasMembers(members);
}

}  // namespace

const StoredObject* StoredObject::Child(std::string_view child_key) const {
  const auto found = std::ranges::find(children, child_key, &StoredObject::key);
  return found == children.end() ? nullptr : &*found;
}

bool StoredObject::HasVariables() const {
  return !variables.empty() || std::ranges::any_of(children, &StoredObject::HasVariables);
}

void Checkpoint::TakeTrainingConfig(const Json& config) {
  if (const Json& flag = Member(config, "jit_compile"); flag.is_boolean()) dialect.compiled = flag.get<bool>();
  if (loss.is_null()) {
    loss = Untangle(Member(config, "loss"));
    loss_weights = Untangle(Member(config, "loss_weights"));
  }
  if (optimizer_config.is_null())
    optimizer_config = Untangle(Member(config, config.contains("optimizer_config") ? "optimizer_config" : "optimizer"));
}

void Checkpoint::TakeVersion(const std::string& keras_version, const std::string& backend) {
  if (version.empty() && !keras_version.empty()) {
    version = keras_version;
    const std::optional<bool> compiled = dialect.compiled;
    dialect = Dialect::FromVersion(version);
    dialect.compiled = compiled;
  }
  if (dialect.backend.empty()) dialect.backend = backend;
}

bool IsZip(const Input& input) { return LooksLikeZip(input.bytes.view()); }

Checkpoint ReadZipFile(const Input& input) { return ReadZipBytes(input.bytes); }

bool IsFolder(const Input& input) { return IsFile(input.path / "model.weights.h5"); }

Checkpoint ReadFolder(const Input& input) {
  Members members;
  for (const fs::directory_entry& entry : fs::directory_iterator(input.path)) {
    if (const std::string name = entry.path().filename(); IsKerasMember(name))
      members[name] = Bytes::MapFile(entry.path());
  }
  return ReadKerasMembers(members);
}

bool IsPickle(const Input& input) { return LooksLikePickle(input.bytes.view()); }

Checkpoint ReadPickle(const Input& input) {
  std::vector<Bytes> payloads = ByteStringsOfPickle(input.bytes);
  std::erase_if(payloads,
                [](const Bytes& bytes) { return !LooksLikeZip(bytes.view()) && !LooksLikeTar(bytes.view()); });
  if (payloads.size() != 1) {
    Refuse(Invalid("the pickle holds ", payloads.size(),
                   " saved Keras models, and must hold one. Save the model with model.save or torch.save."));
  }
  const auto read_tar = [&] {
    const Members members = ReadTar(payloads[0]);
    return ReadSavedModel([&](const std::string& name) -> Bytes {
      if (!members.contains(name)) Refuse(absl::NotFoundError("the pickled SavedModel lacks " + name));
      return members.at(name);
    });
  };
  Checkpoint checkpoint = LooksLikeZip(payloads[0].view()) ? ReadZipBytes(payloads[0]) : read_tar();
  checkpoint.format = "pickled " + checkpoint.format;
  return checkpoint;
}

}  // namespace onnx_resume::keras
