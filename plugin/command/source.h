// From the command line's account of a checkpoint to what it holds.
#pragma once

#include "converters/reading.h"
#include "plugin/command/commands.h"

namespace onnx_resume::command {

// A name as JSON text, or the content of a JSON file. An output of a graph may have slashes in its name.
Json NameOrFile(const std::string& given, bool may_be_output = false);

ExportOptions OptionsFrom(const SourceArguments& source);

Reading ReadWhatCanBe(const SourceArguments& source);

}  // namespace onnx_resume::command
