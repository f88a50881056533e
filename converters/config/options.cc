#include "converters/config/options.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <span>

#include "base/platform/system.h"
#include "base/refusal.h"

namespace onnx_resume {
namespace {

Json ParseValue(std::string_view text) {
  const auto json = Attempt([&] {
    return ParseJson(
        absl::StrReplaceAll(text, {{"(", "["}, {")", "]"}, {"True", "true"}, {"False", "false"}, {"None", "null"}}));
  });
  double number = 0;
  return json.ok() ? *json : absl::SimpleAtod(text, &number) ? Json(number) : Json(text);
}

}  // namespace

Json ParseCall(std::string_view text) {
  const std::pair<std::string_view, std::string_view> halves = absl::StrSplit(text, absl::MaxSplits(':', 1));
  // A piece without a key goes on with the list before it.
  std::vector<std::string> settings;
  for (const std::string_view piece : absl::StrSplit(halves.second, ',', absl::SkipWhitespace())) {
    const bool has_key = piece.find('=') != std::string_view::npos;
    if (!has_key && (settings.empty() || settings.back().find_first_of("([") == std::string::npos)) {
      Refuse(Invalid("'", piece, "' in '", text, "' is not of the form key=value."));
    }
    absl::StrAppend(has_key ? &settings.emplace_back() : &settings.back(), has_key ? "" : ",", piece);
  }
  Json kwargs = Json::object();
  for (const std::string& setting : settings) {
    const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(setting, absl::MaxSplits('=', 1));
    const std::string key(absl::StripAsciiWhitespace(parts.first));
    if (kwargs.contains(key)) Refuse(Invalid("'", text, "' gives '", key, "' twice."));
    kwargs[key] = ParseValue(absl::StripAsciiWhitespace(parts.second));
  }
  return {{"name", absl::StripAsciiWhitespace(halves.first)}, {"kwargs", kwargs}};
}

bool Globs::MatchAny(const std::vector<std::string>& names) {
  bool matched = false;
  for (size_t i = 0; i < patterns_.size(); ++i) {
    for (const std::string& name : names) {
      if (platform::MatchesGlob(patterns_[i], name)) used_[i] = matched = true;
    }
  }
  return matched;
}

void Globs::RequireAllUsed() const {
  for (size_t i = 0; i < patterns_.size(); ++i) {
    if (!used_[i])
      Refuse(Invalid(option_, " '", patterns_[i],
                     "' matches no trained weight. `onnx-resume inspect` lists their names."));
  }
}

std::string SomeOf(const std::vector<std::string>& names) {
  constexpr size_t kShown = 6;
  if (names.size() <= kShown + 1) return absl::StrJoin(names, ", ");
  return absl::StrCat(absl::StrJoin(std::span(names).first(kShown), ", "), " and ", names.size() - kShown, " more");
}

}  // namespace onnx_resume
