#include "base/text.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <utf8_validity.h>

#include <charconv>
#include <cmath>

#include "base/refusal.h"

namespace onnx_resume {
namespace {

template <typename Number>
std::optional<Number> ParseAs(std::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  if (!text.starts_with("+-")) absl::ConsumePrefix(&text, "+");
  Number number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

// The control character that the UTF-8 text begins with, if any. Those that break or turn a line count too.
std::optional<std::pair<unsigned, size_t>> ControlAndLength(std::string_view text) {
  const auto byte = [&](size_t i) -> unsigned { return static_cast<unsigned char>(text[i]); };
  if (byte(0) < 0x20 || byte(0) == 0x7f) return std::pair(byte(0), 1);
  if (byte(0) == 0xc2 && byte(1) < 0xa0) return std::pair(byte(1), 2);
  const unsigned code = byte(0) == 0xe2 ? 0x2000 | (byte(1) & 0x3f) << 6 | (byte(2) & 0x3f) : 0;
  if ((code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069)) return std::pair(code, 3);
  return std::nullopt;
}

}  // namespace

std::optional<double> ParseNumber(std::string_view text) { return ParseAs<double>(text); }

std::optional<int64_t> ParseWholeNumber(std::string_view text) {
  if (const auto whole = ParseAs<int64_t>(text)) return whole;
  const double number = ParseNumber(text).value_or(NAN);
  // "10.000" may mean ten thousand.
  const bool is_plain = text.find('.') == std::string_view::npos || text.find_first_of("eE") != std::string_view::npos;
  if (!is_plain || !(std::abs(number) < 0x1p53) || number != std::floor(number)) return std::nullopt;
  return static_cast<int64_t>(number);
}

std::string_view Utf8Text(std::string_view bytes) {
  // UTF-16 of Latin letters is valid UTF-8 with every other character null.
  if (!utf8_range::IsStructurallyValid(bytes) || bytes.find('\0') != std::string_view::npos)
    Refuse(Invalid("it is not text in UTF-8. Save it in that encoding; PowerShell's > writes UTF-16."));
  return absl::StripPrefix(bytes, "\xef\xbb\xbf");
}

std::string Printable(std::string_view bytes) {
  std::string printable;
  for (size_t i = 0, valid = 0; i < bytes.size();) {
    if (i >= valid) valid = i + utf8_range::SpanStructurallyValid(bytes.substr(i));
    if (i == valid) {
      absl::StrAppendFormat(&printable, "\\x%02x", static_cast<unsigned char>(bytes[i++]));
    } else if (const auto control = ControlAndLength(bytes.substr(i))) {
      const auto [code, length] = *control;
      printable += code < 0x100 ? absl::StrFormat("\\x%02x", code) : absl::StrFormat("\\u%04x", code);
      i += length;
    } else {
      printable += bytes[i++];
    }
  }
  return printable;
}

std::string PrintableMessage(std::string_view message) {
  std::string printable;
  for (const std::string_view line : absl::StrSplit(message, "\n  "))
    absl::StrAppend(&printable, printable.empty() ? "" : "\n  ", Printable(absl::StrReplaceAll(line, {{"\n", " "}})));
  return printable;
}

}  // namespace onnx_resume
