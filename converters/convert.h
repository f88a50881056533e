// The dialects of optimizer configs, and the ways into and out of them.
#pragma once

#include "converters/config/recipe.h"

namespace onnx_resume {

struct ConfigDialect {
  std::string_view name;
  Json (*write)(Recipe&);
};
const std::vector<ConfigDialect>& ConfigDialects();

// The dialect is recognised by content.
Recipe ReadRecipe(const Json& source);

// What --optimizer gives for a new run: a class, a registered rule or a rule of ours by name, with settings,
// or any dialect's config.
Recipe RecipeOfOption(const Json& given);

struct Conversion {
  Json config;
  std::vector<std::string> differences;
};

// A difference is a refusal, unless `approximate`. `insist` is how the user asks for that.
Conversion ConvertConfig(const Json& source, std::string_view target, bool approximate,
                         std::string_view insist = "Add --approximate");

}  // namespace onnx_resume
