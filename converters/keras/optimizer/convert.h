// Keras's side of `convert`.
#pragma once

#include "converters/config/recipe.h"
#include "converters/keras/dialect.h"

namespace onnx_resume::keras {

Recipe ReadConfig(const Json& serialized);
// As keras.optimizers.serialize would give it.
Json WriteConfig(Recipe& recipe, Generation generation);

// Muon and MultiOptimizer choose a rule for each weight, which no Recipe describes.
bool OnlyKeras3Has(const Json& serialized);

}  // namespace onnx_resume::keras
