#pragma once

#include <string>
#include <string_view>

namespace onnx_resume::report {

// Names come from files, so control characters are spelled out and never reach a terminal.
std::string Printable(std::string_view bytes);

// Text for an element's content or an attribute's value. Control characters are spelled out.
std::string Escaped(std::string_view text);

}  // namespace onnx_resume::report
