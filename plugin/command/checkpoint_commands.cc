// export, inspect and convert: the commands that take what a framework wrote.
#include <iostream>

#include "base/refusal.h"
#include "converters/config/recipe.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/run/run_file.h"
#include "plugin/command/describe.h"
#include "plugin/command/source.h"
#include "plugin/command/terminal.h"
#include "plugin/report/page.h"

namespace onnx_resume::command {

absl::Status Export(const SourceArguments& source, const std::string& output) {
  RETURN_IF_ERROR(CheckDistinct(output, {source.path, source.model_config, source.graph}));
  ASSIGN_OR_RETURN(const ExportOptions options, OptionsFrom(source));
  ASSIGN_OR_RETURN(Exported exported, ExportCheckpoint(source.path, options));
  ASSIGN_OR_RETURN(const Model model, TrainableModel(exported.run, std::move(exported.network)));
  const absl::Status saved = SaveRun(model, output);
  RETURN_IF_ERROR(absl::IsDataLoss(saved) ? Within(source.path, saved) : saved);
  PrintRun(exported.run, /*with_table=*/false);
  Say("wrote         " + output);
  return absl::OkStatus();
}

absl::Status Inspect(const SourceArguments& source, bool as_json, const std::string& page) {
  RETURN_IF_ERROR(CheckDistinct(page, {source.path, source.model_config, source.graph}));
  Run run;
  std::string obstacle;
  if (IsOnnxFile(source.path)) {
    ASSIGN_OR_RETURN(const Model model, ReadModel(source.path));
    ASSIGN_OR_RETURN(run, Within(source.path, DescribeRun(model)));
    // Validating a huge graph would take longer than all the rest, and `check` does it.
    constexpr size_t kMostNodesValidated = 10'000;
    const bool is_huge = !model.training.empty() && model.training[0].algorithm.nodes.size() > kMostNodesValidated;
    absl::Status valid = is_huge ? absl::OkStatus() : ValidateTraining(model);
    if (!page.empty()) valid.Update(VerifyChecksums(model));
    obstacle = valid.message();
  } else {
    ASSIGN_OR_RETURN(Reading reading, ReadWhatCanBe(source));
    run = std::move(reading.exported.run);
    obstacle = reading.obstacle.message();
  }
  if (!page.empty()) {
    const std::filesystem::path path = (std::filesystem::absolute(source.path) / ".").lexically_normal().parent_path();
    ASSIGN_OR_RETURN(const std::string html,
                     Within(source.path, Catching([&] { return report::Page(run, path.filename(), obstacle); })));
    RETURN_IF_ERROR(WriteFile(page, html));
  }
  if (as_json) {
    Json json = DescribeAsJson(run);
    if (!obstacle.empty()) json["obstacle"] = obstacle;
    SayJson(json);
    return absl::OkStatus();
  }
  PrintRun(run, /*with_table=*/page.empty());
  if (!page.empty()) Say("wrote         " + page);
  if (!obstacle.empty()) Note("cannot be resumed as it is: " + obstacle);
  return absl::OkStatus();
}

absl::Status Convert(const std::string& config, const std::string& dialect, bool approximate) {
  ASSIGN_OR_RETURN(const Json source, NameOrFile(config));
  ASSIGN_OR_RETURN(const Conversion conversion, Within(config, ConvertConfig(source, dialect, approximate)));
  for (const std::string& difference : conversion.differences) Note("differs in " + difference);
  std::cout << DumpJson(conversion.config, 2) << '\n';
  return absl::OkStatus();
}

}  // namespace onnx_resume::command
