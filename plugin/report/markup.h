#pragma once

#include <string>
#include <string_view>

namespace onnx_resume::report {

// Text for an element's content or an attribute's value. Control characters are spelled out.
std::string Escaped(std::string_view text);

}  // namespace onnx_resume::report
