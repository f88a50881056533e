#include "converters/keras/formats/checkpoint.h"

#include <absl/strings/escaping.h>

#include <algorithm>

#include "base/folder.h"
#include "base/refusal.h"
#include "base/registry.h"
#include "converters/containers/hdf5.h"
#include "converters/containers/pickle.h"
#include "converters/keras/formats/readers.h"

namespace onnx_resume::keras {
namespace {

namespace fs = std::filesystem;

template <bool (*kLooksLike)(std::string_view)>
bool Begins(const Source& source) {
  return source.bytes && kLooksLike(source.bytes->view());
}

Bytes BytesOf(const Source& source) { return source.bytes.value_or(Bytes()); }

Checkpoint ReadZipBytes(const Bytes& bytes) {
  constexpr uint64_t kLargestReadAtOnce = uint64_t{32} << 20;
  const Members members = ReadZip(bytes, [](std::string_view name, uint64_t size) {
    if (!IsKerasMember(name)) return MemberUse::kNot;
    return name.ends_with(".h5") && size > kLargestReadAtOnce ? MemberUse::kLazily : MemberUse::kVerified;
  });
  return ReadKerasMembers(members);
}

Checkpoint ReadUnzipped(const Source& source) {
  Members members;
  for (const fs::directory_entry& entry : fs::directory_iterator(source.path)) {
    if (const std::string name = entry.path().filename(); IsKerasMember(name))
      members[name] = Bytes::MapFile(entry.path());
  }
  return ReadKerasMembers(members);
}

Checkpoint ReadPickled(const Source& source) {
  std::vector<Bytes> payloads = ByteStringsOfPickle(BytesOf(source));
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

fs::path SavedModelFolder(const Source& source) {
  return source.path.extension() == ".pb" ? source.path.parent_path() : source.path;
}

// Users give the prefix, either of its files, the text file that names the newest prefix, or the folder of that.
std::optional<fs::path> BundlePrefix(const Source& source) {
  const fs::path& path = source.path;
  if (IsFile(path.string() + ".index")) return path;
  if (const std::string extension = path.extension();
      source.bytes && (extension == ".index" || extension.starts_with(".data-"))) {
    return fs::path(path).replace_extension();
  }
  const fs::path pointer = source.bytes ? path : path / "checkpoint";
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

const std::vector<FormatEntry>& Formats() {
  static const std::vector<FormatEntry> formats = {
      {"Keras HDF5", "`model.save` to `.h5` or `.hdf5`; `save_weights`, also to `.weights.h5`", Begins<LooksLikeHdf5>,
       [](const Source& source) { return ReadHdf5Checkpoint(BytesOf(source)); }},
      {"Keras zip", "`model.save` to `.keras`", Begins<LooksLikeZip>,
       [](const Source& source) { return ReadZipBytes(BytesOf(source)); }},
      {"Keras folder", "`model.save(..., zipped=False)`",
       [](const Source& source) { return IsFile(source.path / "model.weights.h5"); }, ReadUnzipped},
      {"Keras pickle", "`pickle.dump(model)`, protocols 2 to 5", Begins<LooksLikePickle>, ReadPickled},
      {"SavedModel", "`model.save` to a folder, in Keras 2",
       [](const Source& source) { return IsFile(SavedModelFolder(source) / "saved_model.pb"); },
       [](const Source& source) {
         return ReadSavedModel(
             [&](const std::string& name) { return Bytes::MapFile(SavedModelFolder(source) / name); });
       }},
      {"tf.train.Checkpoint", "`Checkpoint.save`, `CheckpointManager`, and `save_weights` to a prefix, in Keras 2",
       [](const Source& source) { return BundlePrefix(source).has_value(); },
       [](const Source& source) {
         const std::string prefix = BundlePrefix(source).value_or("");
         return ReadTrainCheckpoint([&](const std::string& suffix) { return Bytes::MapFile(prefix + suffix); });
       }},
  };
  return formats;
}

bool IsSeveralFiles(const fs::path& path) {
  return !IsFile(path) && std::ranges::any_of(Formats(), [&](const FormatEntry& format) {
    return format.recognizes({path, std::nullopt});
  });
}

Checkpoint ReadCheckpoint(const fs::path& path) {
  Source source{path, std::nullopt};
  std::error_code ignored;
  if (!fs::is_directory(path, ignored) && !IsFile(path.string() + ".index")) {
    source.bytes = Bytes::MapFile(path);
    if (BytesOf(source).size() == 0) Refuse(Corrupt(path.string(), " is empty. Copy or save the checkpoint again."));
  }
  return At(path.string(), [&] {
    for (const FormatEntry& format : Formats()) {
      if (format.recognizes(source)) return format.read(source);
    }
    Refuse(
        Invalid("this is not a checkpoint that we read. Give one from Keras or PyTorch, or an ONNX "
                "model; `onnx-resume support` lists the formats."));
  });
}

}  // namespace onnx_resume::keras
