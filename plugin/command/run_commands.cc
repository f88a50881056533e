// check, lower, update, merge and import: the commands that take a run.
#include "base/status.h"
#include "converters/containers/archive.h"
#include "converters/containers/npz.h"
#include "converters/containers/safetensors.h"
#include "converters/export.h"
#include "converters/keras/import/import.h"
#include "converters/torch/import.h"
#include "onnx_ext/lower/lower.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/merge.h"
#include "onnx_ext/run/run_file.h"
#include "onnx_ext/run/state.h"
#include "plugin/command/commands.h"
#include "plugin/command/terminal.h"
#include "plugin/trainer/made_up_data.h"

namespace onnx_resume::command {
namespace {

absl::StatusOr<std::vector<NamedTensor>> ReadState(const std::string& path) {
  ASSIGN_OR_RETURN(const Bytes bytes, Bytes::MapFile(path));
  if (LooksLikeSafetensors(bytes.view())) {
    ASSIGN_OR_RETURN(Safetensors file, Within(path, ReadSafetensors(bytes)));
    return std::move(file.tensors);
  }
  if (!LooksLikeZip(bytes.view()))
    return Invalid(path, " is neither safetensors nor .npz. Write it with safetensors' save_file or numpy.savez.");
  ASSIGN_OR_RETURN(const Arrays arrays, ReadNpz(path));
  if (arrays.empty())
    return Invalid(path, " holds no NumPy arrays. Write it with safetensors' save_file or numpy.savez.");
  std::vector<NamedTensor> state;
  for (const auto& [name, array] : arrays) {
    ASSIGN_OR_RETURN(const Tensor tensor, Within(absl::StrCat(path, ": the array '", name, "'"), array));
    state.push_back({name, tensor});
  }
  return state;
}

}  // namespace

absl::Status Check(const std::string& path, bool reseal) {
  ASSIGN_OR_RETURN(const Model model, reseal ? ReadModel(path) : LoadVerified(path));
  RETURN_IF_ERROR(Within(path, ValidateTraining(model)));
  ASSIGN_OR_RETURN(const Run run, Within(path, DescribeRun(model)));
  ASSIGN_OR_RETURN(const TrainingStep step, Within(path, LowerStep(model, {})));
  if (reseal) {
    ASSIGN_OR_RETURN(const Strings stale, StaleTensors(model));
    if (!stale.empty()) RETURN_IF_ERROR(SaveRun(model, path));
    Say(absl::StrCat(path, ": accepted new values of ", stale.size(), " tensors"));
  }
  Say(absl::StrCat(
      path, ": valid, at step ", run.step, ", with ", step.state.size(), " state tensors",
      model.metadata.contains(kManifestKey) ? "" : "; it has no manifest, so there are no checksums to verify"));
  return absl::OkStatus();
}

absl::Status Update(const std::string& path, const std::string& state_path, const std::string& output) {
  RETURN_IF_ERROR(CheckDistinct(output, {state_path}));
  ASSIGN_OR_RETURN(Model model, LoadLazily(path));
  if (model.training.empty()) return Within(path, ValidateTraining(model));
  ASSIGN_OR_RETURN(const Run before, Within(path, DescribeRun(model)));
  ASSIGN_OR_RETURN(const std::vector<NamedTensor> state, ReadState(state_path));
  ASSIGN_OR_RETURN(model, Within(state_path, WithStepState(std::move(model), state)));
  ASSIGN_OR_RETURN(const Run after, Within(state_path, DescribeRun(model)));
  RETURN_IF_ERROR(SaveRun(model, output));
  if (after.step < before.step) Note(absl::StrCat("the state is older than the run, which was at step ", before.step));
  Say(absl::StrCat("wrote ", output, " at step ", after.step));
  return absl::OkStatus();
}

absl::Status MergeRuns(const std::vector<std::string>& paths, const std::vector<double>& weights,
                       const std::string& output) {
  if (!weights.empty() && weights.size() != paths.size())
    return Invalid("there are ", paths.size(), " runs and ", weights.size(),
                   " weights. Give one for each, as in --weights 3,1.");
  std::vector<Branch> branches;
  for (size_t i = 0; i < paths.size(); ++i) {
    if (std::filesystem::exists(paths[i]) && !IsOnnxFile(paths[i]))
      return Invalid(paths[i], " is not a run file. Make one with `onnx-resume export`.");
    ASSIGN_OR_RETURN(Model model, LoadLazily(paths[i]));
    branches.push_back({paths[i], std::move(model), weights.empty() ? 1 : weights[i]});
  }
  ASSIGN_OR_RETURN(const Model merged, Merge(std::move(branches)));
  ASSIGN_OR_RETURN(const Run run, DescribeRun(merged));
  RETURN_IF_ERROR(SaveRun(merged, output));
  Say(absl::StrCat("wrote ", output, " at step ", run.step));
  return absl::OkStatus();
}

absl::Status Import(const ImportArguments& arguments) {
  const auto& [path, target, output, keras_version, loop_clips, steps_per_epoch] = arguments;
  if (target != "keras" && !keras_version.empty()) return Invalid("--keras-version goes with --to keras.");
  if (target != "torch" && (loop_clips || steps_per_epoch))
    return Invalid("--loop-clips and --steps-per-epoch go with --to torch.");
  RETURN_IF_ERROR(CheckDistinct(output, {path}));
  ASSIGN_OR_RETURN(const Model model, LoadLazily(path));
  if (model.training.empty()) return Within(path, ValidateTraining(model));
  ASSIGN_OR_RETURN(const Run run, Within(path, DescribeRun(model)));
  if (!model.metadata.contains(kManifestKey)) {
    return Unsupported(
        path, " has no manifest, so only its graph says what a step does. Continue it with `train` or `lower`.");
  }
  const auto confirm = [&](const Model& rebuilt, std::string_view name) {
    return RequireSameLoss(model, rebuilt, name);
  };
  ASSIGN_OR_RETURN(const Strings notes,
                   Within(path, target == "torch" ? torch::Import(run, output, {loop_clips, steps_per_epoch})
                                                  : keras::Import(run, output, {keras_version}, confirm)));
  for (const std::string& note : notes) Say(note);
  Say(absl::StrCat("wrote         ", output, " at step ", run.step));
  return absl::OkStatus();
}

absl::Status Lower(const std::string& path, const std::string& output, bool no_dropout) {
  RETURN_IF_ERROR(CheckDistinct(output, {path}));
  ASSIGN_OR_RETURN(const Model model, LoadVerified(path));
  const LowerOptions options{.dropout = !no_dropout};
  if (model.training.empty()) {
    ASSIGN_OR_RETURN(const Model lowered, Within(path, LowerInPlace(model, options)));
    RETURN_IF_ERROR(WriteModel(lowered, output));
    Say("wrote " + output);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(TrainingStep step, Within(path, LowerStep(model, options)));
  ASSIGN_OR_RETURN(const Model lowered, Within(path, StepModel(step)));
  std::vector<NamedTensor> state;
  state.reserve(step.state.size());
  for (const TrainingStep::State& tensor : step.state) state.push_back({tensor.name, tensor.saved});

  const std::filesystem::path state_path = std::filesystem::path(output).replace_extension(".state.safetensors");
  ASSIGN_OR_RETURN(OutputFile state_file, OutputFile::Create(state_path));
  RETURN_IF_ERROR(WriteSafetensors(std::move(state), state_file));
  RETURN_IF_ERROR(state_file.Sync());
  // Two names cannot change at once. Another run's step goes first, so that it is never found beside this state.
  const auto replace_state = [&](const FolderLock& lock, std::string_view content) {
    std::error_code ignored;
    if (Bytes::MapFile(output).value_or(Bytes()).view() != content && std::filesystem::remove(output, ignored))
      RETURN_IF_ERROR(lock.Sync());
    return state_file.Rename(lock, state_path.filename());
  };
  RETURN_IF_ERROR(WriteModel(lowered, output, {.before_rename = replace_state}));
  Say(absl::StrCat("wrote ", output, " and ", state_path.string()));
  return absl::OkStatus();
}

}  // namespace onnx_resume::command
