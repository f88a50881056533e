// Writes the state dicts of a run, as its StockLayout arranges them.
#pragma once

#include "converters/torch/formats/writer.h"
#include "optimizers/run.h"

namespace onnx_resume::torch {

// `names` lists each weight's keys. A weight with none is left out.
void WriteWeights(const Run& run, const Json& names, SaveWriter& out);
// The run with its moving average in place of its weights, if it has one.
std::optional<Run> Averaged(Run run);
// `layout` is that of one optimizer.
void WriteOptimizer(const Run& run, const Json& layout, SaveWriter& out);

// Those of all the optimizers.
Json SchedulerStates(const Json& layout);
Json ScalerState(const LossScale& scale);

}  // namespace onnx_resume::torch
