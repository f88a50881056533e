#include "converters/keras/dialect.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <array>
#include <charconv>
#include <tuple>

namespace onnx_resume::keras {

std::string_view NameOf(Generation generation) {
  constexpr std::array kNames = {"standalone Keras", "Keras 2 legacy", "Keras 2", "Keras 3"};
  return kNames.at(static_cast<size_t>(generation));
}

Dialect Dialect::FromVersion(std::string_view version) {
  std::array<int, 3> numbers{};
  const std::vector<std::string_view> parts = absl::StrSplit(version, '.');
  for (size_t i = 0; i < std::min(parts.size(), numbers.size()); ++i)
    std::from_chars(parts[i].begin(), parts[i].end(), numbers[i]);
  return {numbers[0], numbers[1], numbers[2], version.ends_with("-tf")};
}

bool Dialect::AtLeast(int wanted_major, int wanted_minor, int wanted_patch) const {
  return std::tie(major, minor, patch) >= std::tie(wanted_major, wanted_minor, wanted_patch);
}

Json Untangle(const Json& json) {
  if (!json.is_structured()) return json;
  const std::string wrapper = TextMember(json, "class_name");
  if (wrapper == "__tuple__" || wrapper == "TensorShape" || wrapper == "__numpy__" || wrapper == "__tensor__") {
    const Json& content = Member(json, json.contains("items") ? "items" : "config");
    return Untangle(content.is_object() ? Member(content, "value") : content);
  }
  if (TextMember(json, "type") == "ndarray") return Member(json, "value");
  Json plain = json.is_array() ? Json::array() : Json::object();
  for (const auto& [key, value] : json.items()) {
    if (json.is_array()) {
      plain.push_back(Untangle(value));
    } else {
      plain[key] = Untangle(value);
    }
  }
  return plain;
}

std::string Folded(std::string_view name) {
  std::string folded = absl::AsciiStrToLower(name);
  std::erase(folded, '_');
  return folded;
}

bool IsBuiltIn(const Json& object) {
  const std::string module = TextMember(object, "module");
  const std::string package = module.substr(0, module.find('.'));
  if (module.empty()) return Member(object, "registered_name").is_null();
  return package == "keras" || package == "tf_keras" || package == "tensorflow";
}

}  // namespace onnx_resume::keras
