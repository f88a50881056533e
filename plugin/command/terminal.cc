#include "plugin/command/terminal.h"

#include <absl/strings/str_format.h>

#include <filesystem>
#include <iostream>

#include "base/output_file.h"
#include "base/status.h"

namespace onnx_resume::command {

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

void Say(std::string_view line) { std::cout << Printable(line) << '\n'; }
void Note(std::string_view line) { std::cerr << Printable(line) << '\n'; }
void SayJson(const Json& json) {
  std::cout << json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) << '\n';
}

absl::Status WriteFile(const std::string& path, std::string_view content) {
  ASSIGN_OR_RETURN(OutputFile file, OutputFile::Create(path));
  RETURN_IF_ERROR(file.Write(content));
  return file.Commit();
}

absl::Status CheckDistinct(const std::string& output, const std::vector<std::string>& inputs) {
  std::error_code ignored;
  for (const std::string& input : inputs) {
    if (output.empty() || input.empty() ||
        std::filesystem::weakly_canonical(output, ignored) != std::filesystem::weakly_canonical(input, ignored))
      continue;
    return Invalid("writing ", output, " would replace ", input, ". Choose another name.");
  }
  return absl::OkStatus();
}

}  // namespace onnx_resume::command
