// PyTorch's side of `convert`. A chain lists stock classes and functions in the order in which a loop uses them:
// a GradScaler, clipping, the optimizer, then schedulers, each stepped after every update.
#pragma once

#include "converters/config/recipe.h"

namespace onnx_resume::torch {

Recipe ReadConfig(const Json& chain);
Json WriteConfig(Recipe& recipe);

}  // namespace onnx_resume::torch
