#include "onnx_ext/run/run_file.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>

#include <set>

#include "base/refusal.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/manifest.h"

namespace onnx_resume {
namespace {

// Nothing for a file without a manifest.
std::optional<Checksums> RecordedChecksums(const Model& model) {
  const Json manifest = ReadManifest(model);
  if (manifest.is_null()) return std::nullopt;
  Checksums recorded;
  for (const Json& pair : Member(manifest, "checksums")) {
    if (uint64_t checksum = 0; absl::SimpleHexAtoi(TextMember(pair, "xxh3"), &checksum))
      recorded[TextMember(pair, "name")] = checksum;
  }
  return recorded;
}

std::map<std::string, std::string> SealedMetadata(const Model& model, const Checksums& checksums) {
  std::map<std::string, std::string> metadata = model.metadata;
  Json manifest = ReadManifest(model);
  if (manifest.is_null()) return metadata;
  Json& pairs = manifest["checksums"] = Json::array();
  for (const auto& [name, checksum] : checksums) {
    Json& pair = pairs.emplace_back();
    pair["name"] = name;
    pair["xxh3"] = absl::StrCat(absl::Hex(checksum, absl::kZeroPad16));
  }
  metadata[kManifestKey] = DumpJson(manifest);
  return metadata;
}

absl::Status WrongChecksum(std::string_view names) {
  return Corrupt("the checksum is wrong for ", names,
                 ". Either the file is damaged, its data file is from another save, or another program has trained or "
                 "edited it. If it has, accept the new values with `onnx-resume check --reseal`.");
}

void ValidateBindings(const Training& training, const Model& joined) {
  const auto initializers = InitializersOf(joined);
  std::set<std::string> outputs;
  for (const ValueInfo& output : joined.graph.outputs) outputs.insert(output.name);
  std::set<std::string> bound;
  for (const auto& [key, value] : training.update_binding) {
    if (!initializers.contains(key))
      Refuse(Invalid("update_binding assigns to '", key, "', which is not an initializer"));
    if (!bound.insert(key).second) Refuse(Invalid("update_binding assigns to '", key, "' twice"));
    if (!outputs.contains(value))
      Refuse(Invalid("update_binding assigns '", value, "', which is not an output of the algorithm or the graph"));
  }
  if (bound.empty()) Refuse(Invalid("update_binding is empty, so a step would change nothing"));
}

}  // namespace

void ValidateTraining(const Model& model) {
  if (model.training.empty()) {
    Refuse(Invalid(
        "the model has no training_info, so it is not a run. Make one from a checkpoint with `onnx-resume export`."));
  }
  if (model.training.size() > 1) {
    Refuse(Unsupported("the model has ", model.training.size(),
                       " training_info stages, and we run one. Merge their algorithms."));
  }
  Model joined = Concatenated(model);
  const absl::Status status = Attempt([&] {
    ValidateBindings(model.training[0], joined);
    // An algorithm need not state the types of its outputs, and lowering finds any that no node makes.
    joined.graph.outputs.clear();
    RunChecker(joined);
  });
  if (!status.ok())
    Refuse(Invalid(status.message(), "\nMend the program that wrote the file, or export the run again."));
}

Strings StaleTensors(const Model& model) {
  const std::optional<Checksums> recorded = RecordedChecksums(model);
  Strings stale;
  if (!recorded) return stale;
  for (const auto& [name, tensor] : InitializersOf(model)) {
    if (!recorded->contains(name) || recorded->at(name) != tensor->Checksum()) stale.push_back(name);
  }
  return stale;
}

Model LoadVerified(const std::filesystem::path& path) {
  Model model = ReadModel(path, /*copy_inline=*/true);
  if (!model.training.empty()) At(path.string(), [&] { ValidateTraining(model); });
  At(path.string(), [&] { VerifyChecksums(model); });
  return model;
}

Model LoadLazily(const std::filesystem::path& path) {
  constexpr size_t kLargestReadAtOnce = size_t{1} << 20;
  Model model = ReadModel(path);
  if (!model.training.empty()) At(path.string(), [&] { ValidateTraining(model); });
  const std::optional<Checksums> recorded = At(path.string(), [&] { return RecordedChecksums(model); });
  if (!recorded) return model;
  for (const auto& [name, tensor] : InitializersOf(model)) {
    if (!recorded->contains(name) ||
        (tensor->byte_size() <= kLargestReadAtOnce && recorded->at(name) != tensor->Checksum()))
      At(path.string(), [&] { VerifyChecksums(model); });
    if (tensor->byte_size() > kLargestReadAtOnce) *tensor = tensor->Expecting(recorded->at(name), WrongChecksum(name));
  }
  return model;
}

void VerifyChecksums(const Model& model) {
  constexpr size_t kNamesShown = 5;
  Strings stale = StaleTensors(model);
  if (stale.empty()) return;
  if (stale.size() > kNamesShown) {
    stale[kNamesShown] = absl::StrCat("and ", stale.size() - kNamesShown, " more");
    stale.resize(kNamesShown + 1);
  }
  Refuse(WrongChecksum(absl::StrJoin(stale, ", ")));
}

Model Sealed(Model model) {
  Checksums checksums;
  for (const auto& [name, tensor] : InitializersOf(model)) checksums[name] = tensor->Checksum();
  model.metadata = SealedMetadata(model, checksums);
  return model;
}

void SaveRun(const Model& model, const std::filesystem::path& path) {
  return WriteModel(model, path,
                    {.metadata = [&](const Checksums& checksums) { return SealedMetadata(model, checksums); }});
}

}  // namespace onnx_resume
