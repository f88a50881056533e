#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "onnx_ext/model.h"

namespace onnx_resume::command {

// One line to standard output, and one to standard error.
void Say(std::string_view line);
void Note(std::string_view line);
// In ASCII.
void SayJson(const Json& json);

// What was asked for, or else what the run remembers, with a note if that is off.
bool DropoutFor(const Model& model, std::optional<bool> asked);

// Refuses an output that is the same file as an input which must survive.
void CheckDistinct(const std::string& output, const std::vector<std::string>& inputs);

}  // namespace onnx_resume::command
