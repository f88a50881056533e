#include "converters/convert.h"

#include <absl/strings/str_join.h>

#include "converters/config/options.h"
#include "converters/keras/optimizer/convert.h"
#include "converters/optax/config.h"
#include "converters/torch/config.h"
#include "converters/torch/optimizer/classes.h"
#include "onnx_ext/run/extensions.h"
#include "optimizers/custom_rule.h"
#include "optimizers/spec_json.h"
#include "optimizers/validate.h"

namespace onnx_resume {

const std::vector<ConfigDialect>& ConfigDialects() {
  using keras::Generation;
  static const std::vector<ConfigDialect> dialects = {
      {"keras3", [](Recipe& recipe) { return keras::WriteConfig(recipe, Generation::kKeras3); }},
      {"keras2", [](Recipe& recipe) { return keras::WriteConfig(recipe, Generation::kKeras2); }},
      {"keras2-legacy", [](Recipe& recipe) { return keras::WriteConfig(recipe, Generation::kLegacy); }},
      {"torch", torch::WriteConfig},
      {"optax", optax::WriteConfig},
  };
  return dialects;
}

Recipe ReadRecipe(const Json& source) {
  const std::string dialect = TextMember(source, "dialect");
  if (dialect == "torch") return torch::ReadConfig(Member(source, "chain"));
  return dialect == "optax" ? optax::ReadConfig(Member(source, "chain")) : keras::ReadConfig(source);
}

static bool IsKerasCall(const std::string& name, const Json& kwargs) {
  return Attempt([&] { return ReadRecipe({{"class_name", name}, {"config", kwargs}}); }).ok();
}

Recipe RecipeOfOption(const Json& given) {
  const Json call = given.is_string() ? ParseCall(given.get<std::string>()) : given;
  const std::string name = TextMember(call, "name");
  const Json kwargs = call.contains("kwargs") ? call["kwargs"] : Json::object();
  return At("the optimizer", [&] {
    Recipe recipe;
    if (const Spec* registered = FindRegisteredRule(name)) {
      Config config(kwargs);
      recipe.group = {.rule = *registered, .rate = {config.Number("lr")}};
      for (auto& [key, setting] : recipe.group.rule.settings)
        setting = std::holds_alternative<double>(setting) ? config.Number(key) : setting;
      config.Finish();
    } else if (const torch::OptimizerClass* type = torch::FindOptimizerClass(name);
               type && type->name != "SparseAdam") {
      Config config(torch::CompleteOptions(*type, kwargs));
      recipe.group = torch::ReadGroup(*type, config);
      for (const std::string& key : torch::OwnSettingsAmong(*type, kwargs))
        recipe.group.rule.settings[key] = TypedSettingFromJson(recipe.group.rule.kind, key, config.Get(key));
      config.Finish();
      ValidateSettings(recipe.group.rule);
    } else if (FindEntry(Rules(), name) && name != kCustomRule && kwargs.contains("lr") && !IsKerasCall(name, kwargs)) {
      recipe.group = {.rule = {name}, .rate = {Config(kwargs).Number("lr")}};
      for (const auto& [key, value] : kwargs.items()) {
        if (key != "lr") recipe.group.rule.settings[key] = TypedSettingFromJson(name, key, value);
      }
      ValidateSettings(recipe.group.rule);
    } else {
      recipe = ReadRecipe(call.contains("kwargs") ? Json{{"class_name", name}, {"config", kwargs}} : call);
      if (!recipe.differences.empty()) Refuse(Unsupported(recipe.differences[0], "."));
      if (recipe.rule().kind == "muon")
        Refuse(Unsupported(
            "Keras's Muon chooses an optimizer for each layer by its name. Use PyTorch's Muon, with the name muon."));
    }
    return recipe;
  });
}

Conversion ConvertConfig(const Json& source, std::string_view target, bool approximate, std::string_view insist) {
  const ConfigDialect* dialect = FindEntry(ConfigDialects(), target);
  if (!dialect) Refuse(Invalid("'", target, "' is not one of ", EntryNames(ConfigDialects())));
  const std::string own = TextMember(source, "dialect");
  if (own.empty() && target == "keras3" && keras::OnlyKeras3Has(source)) return {source, {}};
  Recipe recipe = ReadRecipe(WithSettingsInPlace(source));
  RequireUsableSettings(recipe.group);
  if (own == target) return {source, {}};
  Conversion conversion{dialect->write(recipe), recipe.differences};
  if (recipe.nadam_product_per_weight != (recipe.rule().kind == "nadam" && target == "keras2")) {
    conversion.differences.emplace_back(
        "nadam: a compiled Keras 2 step advances the product of momenta once for each weight, which changes the "
        "first steps");
  }
  if (!conversion.differences.empty() && !approximate) {
    Refuse(Unsupported("a built-in ", target, " optimizer would train differently. ",
                       absl::StrJoin(conversion.differences, "; "), ". ", insist, " to get the closest one."));
  }
  return conversion;
}

}  // namespace onnx_resume
