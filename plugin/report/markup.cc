#include "plugin/report/markup.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include "base/json.h"

namespace onnx_resume::report {

std::string Printable(std::string_view bytes) {
  // The way through JSON replaces what is not UTF-8.
  const std::string text = Json::parse(DumpJson(bytes));
  std::string printable;
  for (size_t i = 0; i < text.size(); ++i) {
    auto code = static_cast<unsigned char>(text[i]);
    // The second range of controls is two bytes in UTF-8.
    const bool high_control = code == 0xc2 && i + 1 < text.size() && (text[i + 1] & 0xe0) == 0x80;
    if (high_control) code = text[++i];
    printable +=
        high_control || code < 0x20 || code == 0x7f ? absl::StrFormat("\\x%02x", code) : std::string(1, text[i]);
  }
  return printable;
}

std::string Escaped(std::string_view text) {
  return absl::StrReplaceAll(Printable(text),
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

}  // namespace onnx_resume::report
