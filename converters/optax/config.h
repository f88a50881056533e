// Optax's side of `convert`. A chain lists the arguments of optax.chain; a schedule is a call inside the keyword
// arguments.
#pragma once

#include "converters/config/recipe.h"

namespace onnx_resume::optax {

Recipe ReadConfig(const Json& chain);
Json WriteConfig(Recipe& recipe);

// What one transformation does of a rule. Later links add the trust ratio or RMSprop's momentum, and a momentum's place
// in the chain says whether it holds the rate.
Spec FirstLinkOf(Spec rule);

}  // namespace onnx_resume::optax
