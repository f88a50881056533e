// What transformers' Trainer does around the optimizer.
#pragma once

#include "converters/assemble/inference_graph.h"
#include "converters/torch/checkpoint.h"

namespace onnx_resume::torch {

// Fills in the options that the user did not give from the Trainer's arguments.
void TakeTrainerArguments(const Checkpoint& checkpoint, ExportOptions& options, Run& run);

// Whether the Trainer puts a weight into its second group, which has no weight decay.
bool TrainerExemptsFromDecay(const NamedWeight& weight);

ModelHints HintsOf(const TrainerFiles& files);

// The name under which the model has its token table a second time, and which the weights' file leaves out; or "".
std::string TiedHeadName(const TrainerFiles& files, const NamedWeight& table);

}  // namespace onnx_resume::torch
