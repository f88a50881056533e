// From the command line's account of a checkpoint to what it holds.
#pragma once

#include "converters/sources.h"
#include "plugin/command/commands.h"

namespace onnx_resume::command {

// A name as JSON text, or the content of a JSON file. An output of a graph may have slashes in its name.
Json NameOrFile(const std::string& given, bool may_be_output = false);

Json WithFilesRead(const Json& typed);

}  // namespace onnx_resume::command
