#include "converters/torch/entries.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>

namespace onnx_resume::torch {
namespace {

bool HasWord(const std::string& path, std::initializer_list<std::string_view> words) {
  const std::string lower = absl::AsciiStrToLower(path);
  const std::vector<std::string_view> parts = absl::StrSplit(lower, absl::ByAnyChar("._- "));
  return std::ranges::find_first_of(parts, words) != parts.end();
}

bool IsTeacher(const std::string& path) { return HasWord(path, {"teacher", "target"}); }

}  // namespace

bool IsAverage(const std::string& path) {
  return HasWord(path, {"ema", "swa", "avg", "average", "averaged", "shadow"});
}

bool IsSideCopy(const std::string& path) { return IsAverage(path) || IsTeacher(path) || HasWord(path, {"best"}); }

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

bool IsForeignScheduler(const Pickled& object) { return !object["base_values"].is(Pickled::Kind::kNone); }

bool IsNamedLikeScheduler(const std::string& key) {
  return HasWord(key, {"sched", "schedule", "scheduler", "schedulers", "warmup"});
}

OpenQuestion QuestionOnScheduler(const std::string& path) {
  return {
      .text = "'" + path +
              "' looks like a scheduler that we cannot read. If it is none, use --ignore-key. What is the schedule?",
      .option = "schedule",
      .values = {"KIND:KEY=VALUE,..."},
      .leaves_state_unread = true};
}

std::string CallbackPath(const std::string& name) { return "callbacks." + name.substr(0, name.find('{')); }

std::optional<OpenQuestion> QuestionOnCallback(const std::string& name) {
  const std::string path = CallbackPath(name);
  // What WeightAveraging keeps is beside the weights, and is asked about there.
  for (const char* watching : {"Checkpoint", "EarlyStopping", "Timer", "ProgressBar", "SpikeDetection"}) {
    if (path.ends_with(watching)) return std::nullopt;
  }
  if (path == "callbacks.WeightAveraging" || path == "callbacks.EMAWeightAveraging") return std::nullopt;
  return OpenQuestion{
      "Lightning's " + path + " may change the training, and a run cannot follow it. May it be left out?",
      "ignore-key",
      {path}};
}

}  // namespace onnx_resume::torch
