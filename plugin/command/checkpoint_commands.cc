// export, inspect and convert: the commands that take what a framework wrote.
#include <absl/strings/strip.h>

#include "base/refusal.h"
#include "converters/convert.h"
#include "converters/reschedule.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/run/build_model.h"
#include "onnx_ext/run/checksums.h"
#include "onnx_ext/run/run_file.h"
#include "plugin/command/source.h"
#include "plugin/command/terminal.h"
#include "plugin/report/describe.h"
#include "plugin/report/page.h"

namespace onnx_resume::command {
namespace {

// For a file of which nothing can be read. One that is whole is described as far as that goes.
void NameFormat(const std::string& path, const absl::Status& obstacle, bool as_json, bool wants_more) {
  const std::string format(FormatOf(path));
  if (format.empty()) Refuse(obstacle);
  if (!absl::IsUnimplemented(obstacle) || wants_more)
    Refuse({obstacle.code(), absl::StrCat(obstacle.message(), " Its format is ", format, ".")});
  if (as_json) return SayJson({{"source", {{"format", format}}}, {"obstacle", obstacle.message()}});
  Say("source        " + format);
  Note(absl::StrCat("cannot be resumed as it is: ", obstacle.message()));
}

}  // namespace

void Export(const SourceArguments& source, const std::string& output, bool force) {
  const bool replaces_run = AsksToReschedule(source.path, source.options);
  CheckDistinct(output, {replaces_run ? "" : source.path, TextMember(source.options, "model_config"),
                         TextMember(source.options, "graph")});
  Exported exported = ExportCheckpoint(source.path, WithFilesRead(source.options));
  const Model model = BuildRunModel(exported.run, *exported.network);
  std::future<void> checks = StartChecking(model);
  exported.network.reset();
  if (!force) RequireNoProgressLost(output, model, exported.run.step, kForce);
  const absl::StatusOr<std::string> written = Attempt([&] { return SaveRun(model, output, [&] { checks.get(); }); });
  OrRefuse(absl::IsDataLoss(written.status()) ? Within(source.path, written.status()) : written.status());
  for (const std::string& line : report::DescribeAsText(exported.run, /*with_table=*/false)) Say(line);
  Say("wrote         " + *written);
}

void Inspect(const SourceArguments& source, bool as_json, const std::string& page) {
  CheckDistinct(page, {source.path, TextMember(source.options, "model_config"), TextMember(source.options, "graph")});
  Run run;
  report::Obstacles obstacles;
  if (IsOnnxFile(source.path)) {
    const Model model = ReadModel(source.path);
    run = At(source.path, [&] { return DescribeRun(model); });
    // Validating a huge graph would take longer than all the rest, and `check` does it.
    constexpr size_t kMostNodesValidated = 10'000;
    const bool is_huge = !model.training.empty() && model.training[0].algorithm.nodes.size() > kMostNodesValidated;
    obstacles.to_resume = Attempt([&] {
                            if (!is_huge) ValidateTraining(model);
                            if (!page.empty()) VerifyChecksums(model);
                          }).message();
  } else {
    const Json options = WithFilesRead(source.options);
    absl::StatusOr<PartialExport> reading = Attempt([&] { return ReadPartially(source.path, options); });
    if (!reading.ok()) return NameFormat(source.path, reading.status(), as_json, /*wants_more=*/!page.empty());
    run = std::move(reading->exported.run);
    obstacles.to_resume = reading->obstacle.message();
    obstacles.to_optimizer = absl::StripPrefix(reading->optimizer_obstacle.message(), source.path + ": ");
  }
  if (!page.empty()) {
    const std::filesystem::path path = (std::filesystem::absolute(source.path) / ".").lexically_normal().parent_path();
    const std::string html = At(source.path, [&] { return report::Page(run, path.filename(), obstacles); });
    OutputFile::WriteWhole(page, html);
  }
  if (as_json) return SayJson(report::DescribeAsJson(run, obstacles));
  for (const std::string& line : report::DescribeAsText(run, /*with_table=*/page.empty(), obstacles)) Say(line);
  if (!page.empty()) Say("wrote         " + page);
  if (!obstacles.to_resume.empty()) Note("cannot be resumed as it is: " + obstacles.to_resume);
}

void Convert(const std::string& config, const std::string& dialect, bool approximate) {
  const Json source = NameOrFile(config);
  const Conversion conversion = At(config, [&] { return ConvertConfig(source, dialect, approximate); });
  for (const std::string& difference : conversion.differences) Note("differs in " + difference);
  SayJson(conversion.config);
}

}  // namespace onnx_resume::command
