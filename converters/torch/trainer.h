// What transformers' Trainer does around the optimizer.
#pragma once

#include "converters/assemble/inference_graph.h"
#include "converters/torch/checkpoint.h"

namespace onnx_resume::torch {

// Fills in the schedule, if the user gave none, and what else the Trainer's arguments say.
void TakeTrainerArguments(Checkpoint& checkpoint, ExportOptions& options, Run& run);

// Whether the Trainer puts a weight into its second group, which has no weight decay.
bool TrainerExemptsFromDecay(const NamedWeight& weight);

ModelHints HintsOf(const TrainerFiles& files);

// The name under which the model has its token table a second time, and which the weights' file leaves out; or "".
std::string TiedHeadName(const TrainerFiles& files, const NamedWeight& table);

}  // namespace onnx_resume::torch
