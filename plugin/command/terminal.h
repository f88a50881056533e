#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace onnx_resume::command {

// One line to standard output, and one to standard error.
void Say(std::string_view line);
void Note(std::string_view line);
// In ASCII.
void SayJson(const Json& json);

void WriteFile(const std::string& path, std::string_view content);

// Refuses an output that is the same file as an input which must survive.
void CheckDistinct(const std::string& output, const std::vector<std::string>& inputs);

}  // namespace onnx_resume::command
