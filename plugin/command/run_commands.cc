// check, lower and import: the commands that take a run.
#include "converters/containers/safetensors.h"
#include "converters/keras/import/import.h"
#include "converters/torch/import.h"
#include "onnx_ext/lower/lower.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/run_file.h"
#include "optimizers/support/status.h"
#include "plugin/command/commands.h"
#include "plugin/command/terminal.h"
#include "plugin/trainer/probe.h"

namespace onnx_resume::command {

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

absl::Status Import(const std::string& path, const std::string& target, const std::string& output) {
  RETURN_IF_ERROR(CheckDistinct(output, {path}));
  ASSIGN_OR_RETURN(const Model model, LoadVerified(path));
  if (model.training.empty()) return Within(path, ValidateTraining(model));
  ASSIGN_OR_RETURN(const Run run, Within(path, DescribeRun(model)));
  if (!model.metadata.contains(kManifestKey)) {
    return Unsupported(
        path, " has no manifest, so only its graph says what a step does. Continue it with `train` or `lower`.");
  }
  const auto confirm = [&](const Model& rebuilt) { return RequireSameLoss(model, rebuilt, "Keras 3"); };
  ASSIGN_OR_RETURN(const Strings notes,
                   Within(path, target == "torch" ? torch::Import(run, output) : keras::Import(run, output, confirm)));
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
  RETURN_IF_ERROR(WriteModel(lowered, output));
  RETURN_IF_ERROR(state_file.Commit());
  Say(absl::StrCat("wrote ", output, " and ", state_path.string()));
  return absl::OkStatus();
}

}  // namespace onnx_resume::command
