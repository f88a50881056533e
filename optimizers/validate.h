// What the formulas take for granted about a Run, checked once for every source.
#pragma once

#include "optimizers/run.h"

namespace onnx_resume {

// Checks that every kind is in its registry, that the settings and counts are ones that its formula can take, and that
// each weight is in one group at most and has its slots.
void ValidateRun(const Run& run);

void ValidateLayout(const Parameter& parameter);

// For settings that were typed. Those of a checkpoint are what its run really had.
void RequireUsableSettings(const Group& group);

}  // namespace onnx_resume
