// Optax's side of `convert`. A chain lists the arguments of optax.chain; a schedule is a call inside the keyword
// arguments.
#pragma once

#include "converters/config/recipe.h"

namespace onnx_resume::optax {

Recipe ReadConfig(const Json& chain);
Json WriteConfig(Recipe& recipe);

}  // namespace onnx_resume::optax
