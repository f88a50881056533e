#include "converters/assemble/side_copies.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>

#include "base/refusal.h"

namespace onnx_resume {
namespace {

bool HasAnyWord(const std::string& path, std::initializer_list<std::string_view> words) {
  const std::string lower = absl::AsciiStrToLower(path);
  const std::vector<std::string_view> parts = absl::StrSplit(lower, absl::ByAnyChar("._-/ "));
  return std::ranges::find_first_of(parts, words) != parts.end();
}

bool IsTeacher(const std::string& path) { return HasAnyWord(path, {"teacher", "target"}); }

}  // namespace

bool IsAverage(const std::string& path) {
  return HasAnyWord(path, {"ema", "swa", "avg", "average", "averaged", "shadow"});
}

bool IsSideCopy(const std::string& path) { return IsAverage(path) || IsTeacher(path) || HasAnyWord(path, {"best"}); }

OpenQuestion QuestionOnSideCopy(const std::string& path) {
  if (IsTeacher(path)) {
    return {"The loop may read and update the weights under '" + path + "', which a run cannot. May they be left out?",
            "ignore-key",
            {path}};
  }
  return {"Do you need the copy of the weights under '" + path + "'? A run does not keep it. To leave it out:",
          "ignore-key",
          {path},
          "The weights under '" + path + "' are not needed, and training does not read them."};
}

void CarryAverage(const std::optional<SavedAverage>& average, const ExportOptions& options,
                  absl::FunctionRef<Strings(size_t)> names_of, Run& run) {
  if (!average && options.average_decay)
    Refuse(Invalid("--average-decay needs one average of the weights in the checkpoint, and it has none or several."));
  if (!average) return;
  const std::optional<double> decay = options.average_decay ? options.average_decay : average->decay;
  if (!decay || !(*decay >= 0 && *decay <= 1)) {
    OpenQuestion question = QuestionOnSideCopy(average->key);
    question.text = "Do you need the average of the weights under '" + average->key +
                    "'? If it moves after every update, --average-decay N keeps updating it. To leave it out:";
    return run.Ask(question);
  }
  std::map<size_t, Tensor> found;
  for (const size_t index : TrainedParameters(run)) {
    for (const std::string& name : names_of(index)) {
      const auto saved = average->tensors.find(name);
      if (saved != average->tensors.end() && IsFloat(saved->second.dtype()) &&
          saved->second.shape() == run.parameters[index].value.shape())
        found.emplace(index, saved->second);
    }
    if (found.contains(index)) continue;
    if (!options.average_decay) return run.Ask(QuestionOnSideCopy(average->key));
    Refuse(Invalid("the average under '", average->key, "' lacks ", run.parameters[index].name,
                   ", so it cannot be updated. Leave it out with --ignore-key."));
  }
  for (const auto& [index, tensor] : found) run.parameters[index].slots["average"] = tensor;
  for (Optimizer& optimizer : run.optimizers) optimizer.steps.push_back({"ema", {{"momentum", *decay}}});
  run.Conclude(
      absl::StrCat("The average under '", average->key, "' keeps being updated, with the decay ", *decay, "."));
  if (found.size() < run.parameters.size())
    run.Assume("Only the trained weights are averaged. The averaged model takes the others as they are in training.");
}

}  // namespace onnx_resume
