// From a Run that came from Keras to a .keras file for Keras 3.
#pragma once

#include <absl/functional/function_ref.h>

#include <filesystem>

#include "onnx_ext/model.h"
#include "optimizers/run.h"

namespace onnx_resume::keras {

// For a model of Keras 2, `confirm` gets the run as Keras 3 would compute it, and fails if that is another.
// Without a `backend`, the file is for the source's. Returns what the user must know to load the file.
absl::StatusOr<Strings> Import(const Run& run, const std::filesystem::path& path,
                               absl::FunctionRef<absl::Status(const Model&)> confirm, const std::string& backend = {});

}  // namespace onnx_resume::keras
