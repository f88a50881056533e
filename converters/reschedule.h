// `export` of a run file: the same run with another learning rate or schedule.
#pragma once

#include "converters/assemble/assemble.h"

namespace onnx_resume {

// Whether the file is a run, and the options ask for such a change.
bool AsksToReschedule(const std::filesystem::path& path, const Json& options);

Exported Rescheduled(const std::filesystem::path& path, Json options, bool as_keywords);

}  // namespace onnx_resume
