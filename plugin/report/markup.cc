#include "plugin/report/markup.h"

#include <absl/strings/str_replace.h>

#include "base/text.h"

namespace onnx_resume::report {

std::string Escaped(std::string_view text) {
  return absl::StrReplaceAll(Printable(text),
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

}  // namespace onnx_resume::report
