// Runtimes hold int64 in 32 bits or compute it in float32, so a portable step keeps its integers below 2^24.
#pragma once

#include "onnx_ext/lower/lower.h"

namespace onnx_resume {

// Adds a check on the integers that come from the batch, if the loss reads any.
void CheckIntegersAreSmall(TrainingStep& step);

// For Importer::Intercept. A schedule may name a count that no run reaches; other large constants are refused.
Values WithSmallConstants(const Node& node, const Values& inputs);
void RefuseLargeConstants(const Graph& graph);

}  // namespace onnx_resume
