// A run as one step in standard operators, and the state that the step starts from.
#pragma once

#include <filesystem>

#include "onnx_ext/lower/fixed_shapes.h"

namespace onnx_resume {

struct LoweringChoices {
  bool dropout = true;
  bool portable = false;
  FixedShapes shapes = {};
  bool evaluation = false;
};

struct LoweredRun {
  Model step;
  std::vector<NamedTensor> state = {};
  std::optional<Model> evaluation = {};
  // Of the state's file: the place in the data, and the seed.
  std::map<std::string, std::string> metadata = {};
};

// A model with training operators and no training_info is lowered in place, and has no state.
LoweredRun LowerRun(Model model, const LoweringChoices& choices);

// Refuses to replace a file of another kind, beside the step too.
void RequireRoomForLowered(const LoweredRun& lowered, const std::filesystem::path& path, std::string_view force);

// Returns the names of the files, for a message.
std::string SaveLowered(LoweredRun lowered, const std::filesystem::path& path);

}  // namespace onnx_resume
