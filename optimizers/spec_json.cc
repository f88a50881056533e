#include "optimizers/spec_json.h"

#include <algorithm>
#include <cmath>

#include "base/refusal.h"

namespace onnx_resume {
namespace {

Setting SettingFromJson(const std::string& kind, const std::string& key, const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_string()) return json.get<std::string>();
  if (json.is_array() && std::ranges::all_of(json, &Json::is_number)) return json.get<std::vector<double>>();
  // JSON has no infinity, so such a hyperparameter is written as null and then taken from the graph.
  if (json.is_null()) return double{NAN};
  if (!json.is_number()) Refuse(Corrupt("'", key, "' of ", kind, " is not a flag, number, text or list of numbers."));
  // JSON does not tell 1 from 1.0, and other programs write either.
  const double number = json;
  const DeclaredSetting* declared = FindDeclared(kind, key);
  if (!declared || !std::holds_alternative<int64_t>(declared->value)) return number;
  if (number != std::floor(number) || std::abs(number) >= 0x1p63)
    Refuse(Corrupt("'", key, "' of ", kind, " is no whole number."));
  return json.get<int64_t>();
}

}  // namespace

Setting TypedSettingFromJson(const std::string& kind, const std::string& key, const Json& json) {
  const auto setting = Attempt([&] { return SettingFromJson(kind, key, json); });
  if (!setting.ok()) Refuse(Invalid(setting.status().message()));
  if (const auto* number = std::get_if<double>(&*setting); number && std::isnan(*number))
    Refuse(Invalid("'", key, "' of ", kind, " is no number."));
  return *setting;
}

Json SpecToJson(const Spec& spec) {
  Json json = {{"kind", spec.kind}};
  for (const auto& [key, setting] : spec.settings) std::visit([&](const auto& value) { json[key] = value; }, setting);
  return json;
}

Spec SpecFromJson(const Json& json) {
  Spec spec{json.at("kind").get<std::string>()};
  for (const auto& [key, value] : json.items()) {
    if (key != "kind") spec.settings[key] = SettingFromJson(spec.kind, key, value);
  }
  return spec;
}

}  // namespace onnx_resume
