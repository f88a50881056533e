// What `train` and `eval` share.
#pragma once

#include "onnx_ext/lower/fixed_shapes.h"
#include "plugin/command/commands.h"
#include "plugin/trainer/evaluator.h"

namespace onnx_resume::command {

Provider ProviderOf(const ProviderArguments& arguments);

// The inputs with a default that the data gives all the same.
std::set<std::string> OverriddenBy(const DataFiles& files, const Model& model);

// For a device, the size in the data of each named axis but the rows. It lets a loop be unrolled.
FixedShapes SizesFor(const Provider& provider, const DataFiles& files, const Model& model);

Evaluator EvaluatorFor(const Model& model, const DataFiles& files, int threads, const Provider& provider);

// "loss 0.25, accuracy 0.9"
std::string MetricsAsText(const Evaluator::Metrics& metrics);

}  // namespace onnx_resume::command
