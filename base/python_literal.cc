#include "base/python_literal.h"

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>

#include "base/limits.h"
#include "base/text.h"

namespace onnx_resume {
namespace {

class LiteralReader {
 public:
  explicit LiteralReader(std::string_view text) : rest_(text) {}

  std::optional<Json> ReadAll() {
    std::optional<Json> value = Read(0);
    return Next().empty() ? value : std::nullopt;
  }

 private:
  // What is left after any space and comments.
  std::string_view Next() {
    while ((rest_ = absl::StripLeadingAsciiWhitespace(rest_)).starts_with('#'))
      rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
    return rest_;
  }

  bool Take(std::string_view token) { return Next().starts_with(token) && absl::ConsumePrefix(&rest_, token); }

  bool IsAtString() { return absl::StripPrefix(Next(), "u").find_first_of("'\"") == 0; }

  std::optional<Json> Read(int depth) {
    if (depth > limits::kJsonDepth) return std::nullopt;
    if (Take("(")) return ReadItems(")", depth);
    if (Take("[")) return ReadItems("]", depth);
    if (Take("{")) return ReadItems("}", depth);
    return IsAtString() ? ReadStrings() : ReadWord();
  }

  std::optional<Json> ReadItems(std::string_view closing, int depth) {
    Json items = closing == "}" ? Json::object() : Json::array();
    for (bool may_follow = true; !Take(closing); may_follow = Take(",")) {
      const std::optional<Json> item = may_follow ? Read(depth + 1) : std::nullopt;
      if (!item) return std::nullopt;
      if (items.is_array()) {
        items.push_back(*item);
        continue;
      }
      const std::optional<Json> value = item->is_string() && Take(":") ? Read(depth + 1) : std::nullopt;
      if (!value || items.size() > limits::kJsonKeys) return std::nullopt;
      items[item->get<std::string>()] = *value;
    }
    return items;
  }

  // Neighbors are one string.
  std::optional<Json> ReadStrings() {
    std::string text;
    while (IsAtString()) {
      Take("u");
      size_t end = 1;
      while (end < rest_.size() && rest_[end] != rest_[0]) end += rest_[end] == '\\' ? 2 : 1;
      std::string part;
      if (end >= rest_.size() || !absl::CUnescape(rest_.substr(1, end - 1), &part)) return std::nullopt;
      text += part;
      rest_.remove_prefix(end + 1);
    }
    return Json(text);
  }

  std::optional<Json> ReadWord() {
    const std::string_view word = rest_.substr(0, rest_.find_first_of(",:)]}# \t\r\n"));
    rest_.remove_prefix(word.size());
    if (word == "True" || word == "true") return Json(true);
    if (word == "False" || word == "false") return Json(false);
    if (word == "None" || word == "null") return std::make_optional(Json());
    const std::string digits = absl::StrReplaceAll(absl::StripSuffix(word, "L"), {{"_", ""}});
    if (int64_t whole = 0; digits.starts_with("0x") && absl::SimpleHexAtoi(digits, &whole)) return Json(whole);
    const std::optional<double> number = ParseNumber(digits);
    if (!number) return std::nullopt;
    const auto whole = digits.find_first_of(".eE") == std::string::npos ? ParseWholeNumber(digits) : std::nullopt;
    return whole ? Json(*whole) : Json(*number);
  }

  std::string_view rest_;
};

}  // namespace

std::optional<Json> ParsePythonLiteral(std::string_view text) { return LiteralReader(text).ReadAll(); }

}  // namespace onnx_resume
