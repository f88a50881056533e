#include <absl/strings/str_format.h>

#include "base/refusal.h"
#include "converters/assemble/questions.h"
#include "onnx_ext/run/build_model.h"
#include "onnx_ext/run/run_file.h"
#include "plugin/command/source.h"
#include "plugin/command/terminal.h"
#include "plugin/report/comparison.h"

namespace onnx_resume::command {
namespace {

DescribedRun ReadSide(const Json& options, const std::string& path) {
  if (IsOnnxFile(path)) {
    Model model = LoadLazily(path);
    Run run = At(path, [&] { return DescribeRun(model); });
    return {std::move(run), std::move(model)};
  }
  PartialExport reading = ReadPartially(path, WithFilesRead(options));
  // To call two files the same, all that they hold must have been read.
  if (reading.exported.omits_optimizer) Refuse(reading.optimizer_obstacle);
  for (const OpenQuestion& question : reading.exported.run.questions) {
    if (question.leaves_state_unread) Refuse(Unsupported(path, " cannot be compared whole. ", TextOf(question)));
  }
  if (options.contains("graph") || options.contains("model_config")) OrRefuse(reading.obstacle);
  DescribedRun side{std::move(reading.exported.run)};
  if (reading.obstacle.ok() && Member(options, "no_graph") != true)
    side.model = BuildRunModel(side.run, *reading.exported.network);
  return side;
}

std::string Line(const Difference& difference) {
  if (!difference.gap) return absl::StrCat(difference.subject, ": ", difference.a, " | ", difference.b);
  return absl::StrFormat("%s: %d of %d values differ, by up to %.3g (relative %.2g)", difference.subject,
                         difference.gap->unequal, difference.elements, difference.gap->largest,
                         difference.gap->relative());
}

}  // namespace

bool Diff(const DiffArguments& arguments, const Json& options) {
  DescribedRun a = ReadSide(options, arguments.a);
  const std::vector<Difference> differences =
      report::Compare(std::move(a), ReadSide(options, arguments.b), arguments.tolerance);
  if (arguments.as_json) {
    SayJson(report::ToJson(differences));
  } else if (!differences.empty()) {
    Say(absl::StrCat(arguments.a, " | ", arguments.b));
    for (const Difference& difference : differences) Say(Line(difference));
  }
  return !differences.empty();
}

}  // namespace onnx_resume::command
