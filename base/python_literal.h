#pragma once

#include <optional>
#include <string_view>

#include "base/json.h"

namespace onnx_resume {

// Numbers, strings, True, False and None, in lists, tuples and dicts. JSON's words and Python 2's "8L" pass too.
// Nothing if the text is anything else.
std::optional<Json> ParsePythonLiteral(std::string_view text);

}  // namespace onnx_resume
