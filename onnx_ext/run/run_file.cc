#include "onnx_ext/run/run_file.h"

#include <absl/strings/str_join.h>

#include <set>

#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/manifest.h"
#include "optimizers/support/status.h"

namespace onnx_resume {
namespace {

std::string ChecksumText(const Tensor& tensor) { return absl::StrCat(absl::Hex(tensor.Checksum(), absl::kZeroPad16)); }

absl::Status ValidateBindings(const Training& training, const Model& joined) {
  const auto initializers = InitializersOf(joined);
  std::set<std::string> outputs;
  for (const ValueInfo& output : joined.graph.outputs) outputs.insert(output.name);
  std::set<std::string> bound;
  for (const auto& [key, value] : training.update_binding) {
    if (!initializers.contains(key))
      return Invalid("update_binding assigns to '", key, "', which is not an initializer");
    if (!bound.insert(key).second) return Invalid("update_binding assigns to '", key, "' twice");
    if (!outputs.contains(value))
      return Invalid("update_binding assigns '", value, "', which is not an output of the algorithm or the graph");
  }
  if (bound.empty()) return Invalid("update_binding is empty, so a step would change nothing");
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidateTraining(const Model& model) {
  if (model.training.empty()) {
    return Invalid(
        "the model has no training_info, so it is not a run. Make one from a checkpoint with `onnx-resume export`.");
  }
  if (model.training.size() > 1) {
    return Unsupported("the model has ", model.training.size(),
                       " training_info stages, and we run one. Merge their algorithms.");
  }
  Model joined = Concatenated(model);
  absl::Status status = ValidateBindings(model.training[0], joined);
  // An algorithm need not state the types of its outputs, and lowering finds any that no node makes.
  joined.graph.outputs.clear();
  status.Update(RunChecker(joined));
  return status.ok() ? status
                     : Invalid(status.message(), "\nMend the program that wrote the file, or export the run again.");
}

absl::StatusOr<Strings> StaleTensors(const Model& model) {
  ASSIGN_OR_RETURN(const Json manifest, ReadManifest(model));
  Strings stale;
  if (manifest.is_null()) return stale;
  std::map<std::string, Json> recorded;
  for (const Json& pair : Member(manifest, "checksums")) recorded[TextMember(pair, "name")] = Member(pair, "xxh3");
  for (const auto& [name, tensor] : InitializersOf(model)) {
    if (recorded[name] != ChecksumText(*tensor)) stale.push_back(name);
  }
  return stale;
}

absl::StatusOr<Model> LoadVerified(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(Model model, ReadModel(path));
  if (!model.training.empty()) RETURN_IF_ERROR(Within(path.string(), ValidateTraining(model)));
  RETURN_IF_ERROR(Within(path.string(), VerifyChecksums(model)));
  return model;
}

absl::Status VerifyChecksums(const Model& model) {
  constexpr size_t kNamesShown = 5;
  ASSIGN_OR_RETURN(Strings stale, StaleTensors(model));
  if (stale.empty()) return absl::OkStatus();
  if (stale.size() > kNamesShown) {
    stale[kNamesShown] = absl::StrCat("and ", stale.size() - kNamesShown, " more");
    stale.resize(kNamesShown + 1);
  }
  return Corrupt("the checksum is wrong for ", absl::StrJoin(stale, ", "),
                 ". Either the file is damaged, or another program has trained or edited it. If it has, accept the new "
                 "values with `onnx-resume check --reseal`.");
}

absl::StatusOr<Model> WithState(Model model, const std::vector<NamedTensor>& state) {
  const auto initializers = InitializersOf(model);
  for (const auto& [name, tensor] : state) {
    if (!initializers.contains(name))
      return Invalid("the run has no tensor '", name, "'. `onnx-resume inspect` lists its weights and slots.");
    Tensor& old = *initializers.at(name);
    if (tensor.shape() != old.shape() || IsFloat(tensor.dtype()) != IsFloat(old.dtype())) {
      return Invalid("'", name, "' is ", NameOf(old.dtype()), ShapeText(old.shape()), " in the run, but was given as ",
                     NameOf(tensor.dtype()), ShapeText(tensor.shape()), ".");
    }
    old = tensor.Cast(old.dtype());
  }
  return model;
}

absl::StatusOr<Model> Sealed(Model model) {
  ASSIGN_OR_RETURN(Json manifest, ReadManifest(model));
  if (!manifest.is_null()) {
    Json& checksums = manifest["checksums"] = Json::array();
    for (const auto& [name, tensor] : InitializersOf(model))
      checksums.push_back({{"name", name}, {"xxh3", ChecksumText(*tensor)}});
    model.metadata[kManifestKey] = DumpJson(manifest);
  }
  return model;
}

absl::Status SaveRun(Model model, const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(model, Sealed(std::move(model)));
  return WriteModel(model, path);
}

}  // namespace onnx_resume
