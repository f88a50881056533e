// From a Run that came from Keras to a .keras file for Keras 3.
#pragma once

#include <absl/functional/function_ref.h>

#include <filesystem>

#include "onnx_ext/model.h"
#include "optimizers/run.h"

namespace onnx_resume::keras {

// The Keras that will load the file.
struct Target {
  std::string version = {};  // If empty, the source's; or for a run from Keras 2, any recent one.
  std::string backend = {};  // If empty, the source's.
};

// Gets the run as the named Keras would compute it, and fails if that is another.
using Confirm = absl::FunctionRef<void(const Model& rebuilt, std::string_view name)>;

// Returns what the user must know to load the file.
Strings Import(const Run& run, const std::filesystem::path& path, const Target& target, Confirm confirm);

}  // namespace onnx_resume::keras
