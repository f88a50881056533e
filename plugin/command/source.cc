#include "plugin/command/source.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include "base/refusal.h"
#include "base/text.h"

namespace onnx_resume::command {
namespace {

// A JSON list, or one name a line.
Strings ReadNames(const std::string& path) {
  const Bytes bytes = Bytes::MapFile(path);
  const std::string_view text = absl::StripAsciiWhitespace(At(path, [&] { return Utf8Text(bytes.view()); }));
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

Json WithFilesRead(const Json& typed) {
  Json options = Json::object();
  for (const auto& [key, value] : typed.items()) {
    if (value.is_string() && value.get_ref<const std::string&>().empty()) continue;
    options[key] = value;
    if (key == "model_config") options[key] = ReadJsonFile(value.get<std::string>());
    if (key == "param_names") options[key] = ReadNames(value);
    if (key == "loss" || key == "optimizer") options[key] = NameOrFile(value, /*may_be_output=*/key == "loss");
  }
  return options;
}

}  // namespace onnx_resume::command
