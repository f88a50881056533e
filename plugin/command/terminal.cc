#include "plugin/command/terminal.h"

#include <filesystem>
#include <iostream>

#include "base/refusal.h"
#include "base/text.h"
#include "onnx_ext/run/trained.h"

namespace onnx_resume::command {

void Say(std::string_view line) { std::cout << Printable(line) << '\n'; }
void Note(std::string_view line) { std::cerr << Printable(line) << '\n'; }
void SayJson(const Json& json) {
  std::cout << json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) << '\n';
}

bool DropoutFor(const Model& model, std::optional<bool> asked) {
  if (!asked && !TrainsWithDropout(model)) Note("dropout stays off, as in the last training; --dropout turns it on");
  return asked.value_or(TrainsWithDropout(model));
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
