// A run as one step in standard operators, and the state that the step starts from.
#pragma once

#include <filesystem>

#include "onnx_ext/model.h"

namespace onnx_resume {

struct LoweredRun {
  Model step;
  std::vector<NamedTensor> state;
};

LoweredRun LowerRun(const Model& model, bool dropout);

// Where the state goes.
std::filesystem::path StatePathBeside(std::filesystem::path step);

// Returns the names of the files, for a message.
std::string SaveLowered(LoweredRun lowered, const std::filesystem::path& path);

}  // namespace onnx_resume
