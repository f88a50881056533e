#pragma once

#include "base/json.h"

namespace onnx_resume {

// In a migrated manifest until it is saved. The file had no checksums but those of its tensors.
inline constexpr const char* kMigratedKey = "migrated";

// The same manifest in format 2. Nothing else knows format 1.
Json MigrateFromFormat1(Json manifest);

}  // namespace onnx_resume
