// A Spec as a manifest holds it: {"kind": ..., and each setting}.
#pragma once

#include "base/json.h"
#include "optimizers/spec.h"

namespace onnx_resume {

Json SpecToJson(const Spec& spec);
// Whether the settings are the kind's own is left to ValidateSettings.
Spec SpecFromJson(const Json& json);

}  // namespace onnx_resume
