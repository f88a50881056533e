#include "plugin/command/source.h"

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "base/refusal.h"
#include "converters/config/options.h"

namespace onnx_resume::command {
namespace {

// A JSON list, or one name a line.
Strings ReadNames(const std::string& path) {
  const Bytes bytes = Bytes::MapFile(path);
  const std::string_view text = absl::StripAsciiWhitespace(absl::StripPrefix(bytes.view(), "\xef\xbb\xbf"));
  if (text.empty()) Refuse(Invalid(path, " is empty. List one weight a line."));
  if (text.starts_with('[')) return At(path, [&] { return ParseJson(text).get<Strings>(); });
  Strings names;
  for (const std::string_view line : absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipWhitespace()))
    names.emplace_back(absl::StripAsciiWhitespace(line));
  return names;
}

}  // namespace

Json NameOrFile(const std::string& given, bool may_be_output) {
  if (given.empty()) return Json();
  const std::string name = given.substr(0, given.find(':'));
  const bool is_name = !absl::EndsWithIgnoreCase(given, ".json") &&
                       (name.find('/') == std::string::npos || may_be_output) &&
                       !std::filesystem::is_regular_file(given);
  return is_name ? Json(given) : ReadJsonFile(given);
}

ExportOptions OptionsFrom(const SourceArguments& source) {
  ExportOptions options{.no_decay = source.no_decay,
                        .keras_backend = source.keras_backend,
                        .graph = source.graph,
                        .steps_per_epoch = source.steps_per_epoch,
                        .clip_global_norm = source.clip_global_norm,
                        .freeze = source.freeze,
                        .train = source.train,
                        .padding_rows = source.padding_rows,
                        .ignore_keys = source.ignore_keys,
                        .loss_factor = source.loss_factor,
                        .plain_loop = source.plain_loop,
                        .fresh_optimizer = source.fresh_optimizer,
                        .no_graph = source.no_graph};
  if (!source.schedule.empty()) {
    options.schedule = At("--schedule", [&] { return ParseCall(source.schedule); });
  }
  if (!source.model_config.empty()) {
    options.model_config = ReadJsonFile(source.model_config);
  }
  if (!source.param_names.empty()) {
    options.param_names = ReadNames(source.param_names);
  }
  options.loss = NameOrFile(source.loss, /*may_be_output=*/true);
  options.optimizer = NameOrFile(source.optimizer);
  return options;
}

Reading ReadWhatCanBe(const SourceArguments& source) {
  const ExportOptions options = OptionsFrom(source);
  return ReadWhatCanBe(source.path, options);
}

}  // namespace onnx_resume::command
