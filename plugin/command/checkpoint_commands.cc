// export, inspect and convert: the commands that take what a framework wrote.
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <iostream>

#include "converters/export.h"
#include "converters/options.h"
#include "converters/recipe.h"
#include "onnx_ext/lower/lower.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/run/build_model.h"
#include "onnx_ext/run/run_file.h"
#include "plugin/command/commands.h"
#include "plugin/command/describe.h"
#include "plugin/command/terminal.h"

namespace onnx_resume::command {
namespace {

absl::StatusOr<Json> NameOrFile(const std::string& given, bool may_be_output = false) {
  if (given.empty()) return Json();
  const std::string name = given.substr(0, given.find(':'));
  const bool is_name = !absl::EndsWithIgnoreCase(given, ".json") &&
                       (name.find('/') == std::string::npos || may_be_output) &&
                       !std::filesystem::is_regular_file(given);
  return is_name ? Json(given) : ReadJsonFile(given);
}

// A JSON list, or one name a line.
absl::StatusOr<Strings> ReadNames(const std::string& path) {
  ASSIGN_OR_RETURN(const Bytes bytes, Bytes::MapFile(path));
  const std::string_view text = absl::StripAsciiWhitespace(absl::StripPrefix(bytes.view(), "\xef\xbb\xbf"));
  if (text.empty()) return Invalid(path, " is empty. List one weight a line.");
  if (text.starts_with('[')) return Within(path, Catching([&] { return OrRefuse(ParseJson(text)).get<Strings>(); }));
  Strings names;
  for (const std::string_view line : absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipWhitespace()))
    names.emplace_back(absl::StripAsciiWhitespace(line));
  return names;
}

absl::StatusOr<ExportOptions> OptionsFrom(const SourceArguments& source) {
  ExportOptions options{.no_decay = source.no_decay,
                        .keras_backend = source.keras_backend,
                        .graph = source.graph,
                        .steps_per_epoch = source.steps_per_epoch,
                        .clip_global_norm = source.clip_global_norm,
                        .freeze = source.freeze,
                        .train = source.train,
                        .padding_rows = source.padding_rows,
                        .ignore_keys = source.ignore_keys,
                        .fresh_optimizer = source.fresh_optimizer,
                        .no_graph = source.no_graph};
  if (!source.schedule.empty()) {
    ASSIGN_OR_RETURN(options.schedule, Within("--schedule", Catching([&] { return ParseCall(source.schedule); })));
  }
  if (!source.model_config.empty()) {
    ASSIGN_OR_RETURN(options.model_config, ReadJsonFile(source.model_config));
  }
  if (!source.param_names.empty()) {
    ASSIGN_OR_RETURN(options.param_names, ReadNames(source.param_names));
  }
  ASSIGN_OR_RETURN(options.loss, NameOrFile(source.loss, /*may_be_output=*/true));
  ASSIGN_OR_RETURN(options.optimizer, NameOrFile(source.optimizer));
  return options;
}

// As much as can be read, with the reason that `export` would give for the rest.
absl::StatusOr<Run> DescribeCheckpoint(const SourceArguments& source, std::string& obstacle) {
  ASSIGN_OR_RETURN(ExportOptions options, OptionsFrom(source));
  absl::StatusOr<Exported> exported = ExportCheckpoint(source.path, options);
  obstacle = exported.status().message();
  for (bool* less : {&options.no_graph, &options.weights_only}) {
    *less = true;
    if (!exported.ok()) exported = ExportCheckpoint(source.path, options);
  }
  if (!exported.ok()) return exported.status();
  return std::move(exported->run);
}

}  // namespace

absl::Status Export(const SourceArguments& source, const std::string& output) {
  RETURN_IF_ERROR(CheckDistinct(output, {source.path, source.model_config, source.graph}));
  ASSIGN_OR_RETURN(const ExportOptions options, OptionsFrom(source));
  ASSIGN_OR_RETURN(const Exported exported, ExportCheckpoint(source.path, options));
  ASSIGN_OR_RETURN(Model model, TrainableModel(exported));
  RETURN_IF_ERROR(SaveRun(std::move(model), output));
  PrintRun(exported.run, /*with_table=*/false);
  Say("wrote         " + output);
  return absl::OkStatus();
}

absl::Status Inspect(const SourceArguments& source, bool as_json) {
  Run run;
  std::string obstacle;
  if (IsOnnxFile(source.path)) {
    ASSIGN_OR_RETURN(const Model model, ReadModel(source.path));
    ASSIGN_OR_RETURN(run, Within(source.path, DescribeRun(model)));
    obstacle = ValidateTraining(model).message();
  } else {
    ASSIGN_OR_RETURN(run, DescribeCheckpoint(source, obstacle));
  }
  if (as_json) {
    Json json = DescribeAsJson(run);
    if (!obstacle.empty()) json["obstacle"] = obstacle;
    std::cout << json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) << '\n';
  } else {
    PrintRun(run, /*with_table=*/true);
    if (!obstacle.empty()) Note("cannot be resumed as it is: " + obstacle);
  }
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
