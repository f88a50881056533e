#include "plugin/command/terminal.h"

#include <filesystem>
#include <iostream>

#include "base/platform/output_file.h"
#include "base/refusal.h"
#include "plugin/report/markup.h"

namespace onnx_resume::command {

void Say(std::string_view line) { std::cout << report::Printable(line) << '\n'; }
void Note(std::string_view line) { std::cerr << report::Printable(line) << '\n'; }
void SayJson(const Json& json) {
  std::cout << json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) << '\n';
}

void WriteFile(const std::string& path, std::string_view content) {
  OutputFile file = OutputFile::Create(path);
  file.Write(content);
  return file.Commit();
}

void CheckDistinct(const std::string& output, const std::vector<std::string>& inputs) {
  std::error_code ignored;
  for (const std::string& input : inputs) {
    if (output.empty() || input.empty() ||
        std::filesystem::weakly_canonical(output, ignored) != std::filesystem::weakly_canonical(input, ignored))
      continue;
    Refuse(Invalid("writing ", output, " would replace ", input, ". Choose another name."));
  }
}

}  // namespace onnx_resume::command
