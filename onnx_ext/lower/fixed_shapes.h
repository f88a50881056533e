#pragma once

#include <map>

#include "onnx_ext/model.h"

namespace onnx_resume {

// By the name of an input, or of an axis such as `batch`.
using FixedShapes = std::map<std::string, Shape>;

// Axes of the same name follow, in every input.
Model WithShapes(Model model, const FixedShapes& shapes);

// What an array may also be called: x for a sole input of the model, and y for a sole target. Otherwise empty.
std::string AliasOf(size_t position, size_t input_count, size_t model_input_count);

}  // namespace onnx_resume
