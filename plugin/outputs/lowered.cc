#include "plugin/outputs/lowered.h"

#include "base/folder.h"
#include "converters/containers/safetensors.h"
#include "onnx_ext/lower/lower.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/run/state.h"

namespace onnx_resume {

LoweredRun LowerRun(const Model& model, bool dropout) {
  // An input keeps its default. Integers, such as shapes, must be known now.
  const auto initializers = InitializersOf(model);
  const std::set<std::string> assigned = StateNames(model);
  LowerOptions options{.dropout = dropout, .fed = InputsWithDefaults(model)};
  std::erase_if(options.fed, [&](const std::string& name) {
    return assigned.contains(name) || !IsFloat(initializers.at(name)->dtype());
  });
  TrainingStep step = LowerStep(model, options);
  LoweredRun lowered{StepModel(step)};
  for (const std::string& name : options.fed) lowered.step.graph.initializers.push_back({name, *initializers.at(name)});
  for (const TrainingStep::State& tensor : step.state) lowered.state.push_back({tensor.name, tensor.saved});
  return lowered;
}

std::filesystem::path StatePathBeside(std::filesystem::path step) {
  return step.replace_extension(".state.safetensors");
}

std::string SaveLowered(LoweredRun lowered, const std::filesystem::path& path) {
  OutputFile state_file = OutputFile::Create(StatePathBeside(path));
  WriteSafetensors(std::move(lowered.state), state_file);
  state_file.Sync();
  // Two names cannot change at once. Another run's step goes first, so that it is never found beside this state.
  const auto replace_state = [&](const FolderLock& lock, std::string_view content) {
    std::error_code ignored;
    if (MapIfFile(path).view() != content && std::filesystem::remove(FollowLinks(path), ignored)) lock.Sync();
    return state_file.Rename(lock, state_file.destination().filename());
  };
  const std::string written = WriteModel(lowered.step, path, {.before_rename = replace_state});
  return absl::StrCat(written, " and ", StatePathBeside(path).string());
}

}  // namespace onnx_resume
