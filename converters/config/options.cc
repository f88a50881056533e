#include "converters/config/options.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <span>

#include "base/platform/system.h"
#include "base/python_literal.h"
#include "base/refusal.h"

namespace onnx_resume {
namespace {

void RequireOnlyKeys(const Json& object, std::initializer_list<std::string_view> known, std::string_view remedy) {
  for (const auto& [key, value] : object.items()) {
    if (std::ranges::count(known, key) == 0)
      Refuse(Invalid("the key '", key, "' is not valid next to '", *known.begin(), "'. ", remedy));
  }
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
    kwargs[key] = ParsePythonLiteral(parts.second).value_or(Json(absl::StripAsciiWhitespace(parts.second)));
  }
  return {{"name", absl::StripAsciiWhitespace(halves.first)}, {"kwargs", kwargs}};
}

Json WithSettingsInPlace(Json given, bool is_call) {
  if (given.contains("class_name")) {
    RequireOnlyKeys(given,
                    {"class_name", "config", "module", "registered_name", "shared_object_id", "build_config",
                     "compile_config", "items", "__passive_serialization__"},
                    "The settings go in 'config'.");
  } else if (given.contains("dialect")) {
    RequireOnlyKeys(given, {"dialect", "chain"}, "The settings go in the 'kwargs' of an item of 'chain'.");
  } else if (const std::string name = TextMember(given, "name");
             !name.empty() && (is_call || given.contains("kwargs"))) {
    // Keras's get_config().
    if (given.contains("learning_rate") && !given.contains("kwargs") && name.find('.') == std::string::npos)
      return WithSettingsInPlace({{"class_name", name}, {"config", given}}, /*is_call=*/false);
    Json kwargs = Member(given, "kwargs").is_null() ? Json::object() : given["kwargs"];
    for (const auto& [key, value] : given.items()) {
      if (key == "name" || key == "kwargs") continue;
      if (kwargs.contains(key)) Refuse(Invalid("the config of ", name, " gives '", key, "' twice."));
      kwargs[key] = value;
    }
    given = {{"name", name}, {"kwargs", kwargs}};
  }
  if (!given.is_structured()) return given;
  for (const auto& [key, value] : given.items())
    value = WithSettingsInPlace(std::move(value), key == "chain" || (is_call && given.is_array()));
  return given;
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
