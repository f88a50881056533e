// Text that people type or read.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace onnx_resume {

// All of the text as a decimal number, such as "-1e-4", ".9" or "000100". "0,5" and "0x10" are none.
std::optional<double> ParseNumber(std::string_view text);
// The same, if the number is whole and exact.
std::optional<int64_t> ParseWholeNumber(std::string_view text);

// Without its byte order mark. Refuses another encoding.
std::string_view Utf8Text(std::string_view bytes);

// Names come from files, so control characters and bytes that are not UTF-8 are spelled out.
std::string Printable(std::string_view bytes);
// The same for a message, which keeps the line breaks of an indented list.
std::string PrintableMessage(std::string_view message);

}  // namespace onnx_resume
