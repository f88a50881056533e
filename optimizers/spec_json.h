// A Spec as a manifest holds it: {"kind": ..., and each setting}.
#pragma once

#include "base/json.h"
#include "optimizers/spec.h"

namespace onnx_resume {

// For a value that a user has given, and not a file.
Setting TypedSettingFromJson(const std::string& kind, const std::string& key, const Json& json);

Json SpecToJson(const Spec& spec);
// Whether the settings are the kind's own is left to ValidateSettings.
Spec SpecFromJson(const Json& json);

}  // namespace onnx_resume
