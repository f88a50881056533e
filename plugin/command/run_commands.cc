// check, lower, update, merge and import: the commands that take a run.
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "base/refusal.h"
#include "base/text.h"
#include "converters/config/options.h"
#include "converters/containers/archive.h"
#include "converters/containers/npz.h"
#include "converters/containers/safetensors.h"
#include "converters/keras/import/import.h"
#include "converters/sources.h"
#include "converters/torch/import.h"
#include "onnx_ext/lower/inference_model.h"
#include "onnx_ext/lower/lower.h"
#include "onnx_ext/lower/portable.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/run/adopt.h"
#include "onnx_ext/run/checksums.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/merge.h"
#include "onnx_ext/run/run_file.h"
#include "onnx_ext/run/state.h"
#include "onnx_ext/run/trained.h"
#include "plugin/command/commands.h"
#include "plugin/command/terminal.h"
#include "plugin/outputs/lowered.h"
#include "plugin/trainer/initialization.h"
#include "plugin/trainer/made_up_data.h"

namespace onnx_resume::command {
namespace {

Safetensors ReadState(const std::string& path) {
  const Bytes bytes = Bytes::MapFile(path);
  if (LooksLikeSafetensors(bytes.view())) return At(path, [&] { return ReadSafetensors(bytes); });
  if (!LooksLikeZip(bytes.view()))
    Refuse(Invalid(path, " is neither safetensors nor .npz. Write it with safetensors' save_file or numpy.savez."));
  const Arrays arrays = ReadNpz(path);
  if (arrays.empty())
    Refuse(Invalid(path, " holds no NumPy arrays. Write it with safetensors' save_file or numpy.savez."));
  std::vector<NamedTensor> state;
  for (const auto& [name, array] : arrays) {
    const Tensor tensor = At(absl::StrCat(path, ": the array '", name, "'"), [&] { return OrRefuse(array); });
    state.push_back({name, tensor});
  }
  return {state, {}};
}

// Each is NAME=8x128.
FixedShapes ParseShapes(const Strings& given) {
  FixedShapes shapes;
  for (const std::string_view text : given) {
    const size_t sign = text.rfind('=');
    Shape shape;
    for (const std::string_view size : absl::StrSplit(text.substr(sign + 1), absl::ByAnyChar("xX,")))
      shape.push_back(ParseWholeNumber(size).value_or(-1));
    if (sign == std::string_view::npos || !IsStatic(shape))
      Refuse(Invalid("--shape takes a name and sizes, as in input_ids=8x128, and not '", text, "'."));
    if (!shapes.emplace(text.substr(0, sign), shape).second)
      Refuse(Invalid("--shape names '", text.substr(0, sign), "' twice. Leave one out."));
  }
  return shapes;
}

}  // namespace

void Check(const std::string& path, bool reseal) {
  Model model = reseal ? ReadModel(path) : LoadVerified(path);
  if (reseal) At(path, [&] { ValidateTraining(model); });
  const Run run = DescribeFile(path, model);
  const TrainingStep step = At(path, [&] { return LowerStep(model, {}); });
  if (reseal) {
    const Strings changes = AcceptEdits(model);
    Say(changes.empty() ? path + ": nothing has changed"
                        : SaveRun(model, path) + ": accepted the changes to " + SomeOf(changes));
  }
  Say(absl::StrCat(
      path, ": valid, at step ", run.step, ", with ", step.state.size(), " state tensors",
      model.metadata.contains(kManifestKey) ? "" : "; it has no manifest, so there are no checksums to verify"));
}

void Update(const std::string& path, const std::string& state_path, const std::string& output) {
  CheckDistinct(output, {state_path});
  Model model = LoadLazily(path);
  const Run before = DescribeFile(path, model);
  const Safetensors state = ReadState(state_path);
  model = At(state_path, [&] { return WithStepState(std::move(model), state.tensors); });
  if (const auto place = state.metadata.find(kPositionKey); place != state.metadata.end()) {
    At(state_path + ": its place in the data", [&] { return ParseJson(place->second); });
    model.metadata[kPositionKey] = place->second;
  }
  const Run after = At(state_path, [&] { return DescribeRun(model); });
  if (after.step > before.step) MarkAsTrained(model, TrainsWithDropout(model));
  const std::string written = SaveRun(model, output);
  if (after.step < before.step) Note(absl::StrCat("the state is older than the run, which was at step ", before.step));
  Say(absl::StrCat("wrote ", written, " at step ", after.step));
}

void MergeRuns(const std::vector<std::string>& paths, const std::vector<double>& weights, const std::string& output) {
  if (!weights.empty() && weights.size() != paths.size())
    Refuse(Invalid("there are ", paths.size(), " runs and ", weights.size(),
                   " weights. Give one for each, as in --weights 3,1."));
  std::vector<Branch> branches;
  for (size_t i = 0; i < paths.size(); ++i) {
    if (std::filesystem::exists(paths[i]) && !IsOnnxFile(paths[i]))
      Refuse(Invalid(paths[i], " is not a run file. Make one with `onnx-resume export`."));
    Model model = LoadLazily(paths[i]);
    branches.push_back({paths[i], std::move(model), weights.empty() ? 1 : weights[i]});
  }
  const Model merged = Merge(std::move(branches));
  const Run run = DescribeRun(merged);
  Say(absl::StrCat("wrote ", SaveRun(merged, output), " at step ", run.step));
}

void Import(const ImportArguments& arguments) {
  const auto& [path, target, output, keras_version, loop_clips, steps_per_epoch] = arguments;
  if (target != "keras" && !keras_version.empty()) Refuse(Invalid("--keras-version goes with --to keras."));
  if ((target == "keras" || target == "onnx") && (loop_clips || steps_per_epoch))
    Refuse(Invalid("--loop-clips and --steps-per-epoch do not go with --to ", target, "."));
  CheckDistinct(output, {path});
  Model model = LoadLazily(path);
  if (target == "onnx") {
    const int64_t step = DescribeFile(path, model).step;
    At(path, [&] { return InitializeIfNew(model); });
    const Model inference = At(path, [&] { return InferenceModel(std::move(model), step); });
    return Say(absl::StrCat("wrote         ", WriteModel(inference, output, {.inline_limit = kLargestSingleFile}),
                            " at step ", step));
  }
  if (!model.training.empty()) model = At(path, [&] { return Adopted(model); });
  const Run run = DescribeFile(path, model);
  At(path, [&] { RequireRulesSayAll(model, run); });
  const auto confirm = [&](const Model& rebuilt, std::string_view name) {
    return RequireSameLoss(model, rebuilt, name);
  };
  const Strings notes = At(path, [&] {
    return target != "keras" ? torch::Import(run, target, output, {loop_clips, steps_per_epoch})
                             : keras::Import(run, output, {keras_version}, confirm);
  });
  for (const std::string& note : notes) Say(note);
  Say(absl::StrCat("wrote         ", output, " at step ", run.step));
}

void Lower(const LowerArguments& arguments, bool force) {
  const std::string& path = arguments.run;
  CheckDistinct(arguments.output, {path});
  Model model = LoadVerified(path);
  if (At(path, [&] { return InitializeIfNew(model); })) Note("the initialization graph has given the first weights");
  const LoweringChoices choices{DropoutFor(model, arguments.dropout), arguments.portable, ParseShapes(arguments.shapes),
                                arguments.evaluation};
  LoweredRun lowered = At(path, [&] { return LowerRun(std::move(model), choices); });
  if (!force) RequireRoomForLowered(lowered, arguments.output, kForce);
  const std::string operators = absl::StrJoin(OperatorsOf(lowered.step), ", ");
  const std::string obstacles = choices.portable ? ObstaclesToPortability(lowered.step) : "";
  Say("wrote " + SaveLowered(std::move(lowered), arguments.output));
  Say("operators: " + operators);
  if (!obstacles.empty()) Note(obstacles);
}

}  // namespace onnx_resume::command
