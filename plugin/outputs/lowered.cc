#include "plugin/outputs/lowered.h"

#include "base/folder.h"
#include "converters/containers/safetensors.h"
#include "onnx_ext/graph/noise.h"
#include "onnx_ext/lower/evaluation.h"
#include "onnx_ext/lower/portable.h"
#include "onnx_ext/lower/step_model.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/run/open_order.h"
#include "onnx_ext/run/state.h"
#include "onnx_ext/run/trained.h"
#include "plugin/outputs/replacing.h"

namespace onnx_resume {
namespace {

std::filesystem::path StatePathBeside(std::filesystem::path step) {
  return step.replace_extension(".state.safetensors");
}

std::filesystem::path EvaluationPathBeside(std::filesystem::path step) { return step.replace_extension(".eval.onnx"); }

// Its checks must be outputs.
void RefuseShapesThatFail(const TrainingStep& step) {
  for (const auto& [check, holds] : step.checks) {
    if (const Tensor* known = step.builder->ConstantOf(holds); known && known->Item() == 0)
      Refuse(Invalid("no batch of that shape can be trained on: ", check.message));
  }
}

LoweredRun StepAndState(const Model& model, const LoweringChoices& choices) {
  // An input keeps its default. Integers, such as shapes, must be known now.
  const auto initializers = InitializersOf(model);
  const std::set<std::string> assigned = StateNames(model);
  LowerOptions options{.dropout = choices.dropout,
                       .obeys_checks = choices.portable,
                       .fed = InputsWithDefaults(model),
                       .checks_integers = choices.portable};
  std::erase_if(options.fed, [&](const std::string& name) {
    return assigned.contains(name) || !IsFloat(initializers.at(name)->dtype());
  });
  TrainingStep step = LowerStep(model, options);
  for (const auto& [check, holds] : step.checks) {
    if (check.name == OpenOrderCheck().name) Refuse(Invalid(check.message));
  }
  if (!choices.shapes.empty()) RefuseShapesThatFail(step);
  LoweredRun lowered{choices.portable ? GuardedStepModel(step) : StepModel(step)};
  for (const std::string& name : options.fed) lowered.step.graph.initializers.push_back({name, *initializers.at(name)});
  for (const TrainingStep::State& tensor : step.state) lowered.state.push_back({tensor.name, tensor.saved});
  if (choices.evaluation) {
    EvaluationStep evaluation = LowerEvaluation(model, {}, choices.portable);
    lowered.evaluation = EvaluationModel(evaluation);
  }
  if (model.metadata.contains(kPositionKey)) lowered.metadata[kPositionKey] = model.metadata.at(kPositionKey);
  if (initializers.contains(kSeedName))
    lowered.metadata[kSeedName] = absl::StrCat(initializers.at(kSeedName)->ToInts().at(0));
  return lowered;
}

}  // namespace

LoweredRun LowerRun(Model model, const LoweringChoices& choices) {
  model = WithShapes(std::move(model), choices.shapes);
  if (model.training.empty() && choices.evaluation)
    Refuse(Invalid("the model has no training_info, so it has no loss to evaluate."));
  LoweredRun lowered =
      model.training.empty() ? LoweredRun{LowerInPlace(model, choices.dropout)} : StepAndState(model, choices);
  if (!choices.portable) return lowered;
  lowered.step = Portable(std::move(lowered.step));
  if (lowered.evaluation) lowered.evaluation = Portable(*std::move(lowered.evaluation));
  return lowered;
}

void RequireRoomForLowered(const LoweredRun& lowered, const std::filesystem::path& path, std::string_view force) {
  RequireSameKind(path, OutputKind::kStep, force);
  if (!lowered.state.empty()) RequireSameKind(StatePathBeside(path), OutputKind::kState, force);
  if (lowered.evaluation) RequireSameKind(EvaluationPathBeside(path), OutputKind::kStep, force);
}

std::string SaveLowered(LoweredRun lowered, const std::filesystem::path& path) {
  if (lowered.state.empty()) return WriteModel(lowered.step, path);
  OutputFile state_file = OutputFile::Create(StatePathBeside(path));
  WriteSafetensors(std::move(lowered.state), state_file, lowered.metadata);
  state_file.Sync();
  // Two names cannot change at once. Another run's step goes first, so that it is never found beside this state.
  const auto replace_state = [&](const FolderLock& lock, std::string_view content) {
    std::error_code ignored;
    if (MapIfFile(path).view() != content) {
      const std::filesystem::path evaluation = EvaluationPathBeside(path);
      if (IsOfKind(MapIfFile(evaluation), OutputKind::kStep)) std::filesystem::remove(FollowLinks(evaluation), ignored);
      if (std::filesystem::remove(FollowLinks(path), ignored)) lock.Sync();
    }
    return state_file.Rename(lock, state_file.destination().filename());
  };
  std::string written = WriteModel(lowered.step, path, {.before_rename = replace_state});
  if (lowered.evaluation) absl::StrAppend(&written, ", ", WriteModel(*lowered.evaluation, EvaluationPathBeside(path)));
  return absl::StrCat(written, " and ", StatePathBeside(path).string());
}

}  // namespace onnx_resume
