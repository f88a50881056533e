// What transformers' Trainer does around the optimizer.
#pragma once

#include "converters/export.h"
#include "converters/torch/checkpoint.h"

namespace onnx_resume::torch {

// Fills in the options that the user did not give from the Trainer's arguments.
void TakeTrainerArguments(const Checkpoint& checkpoint, ExportOptions& options, Run& run);

// Whether the Trainer puts a weight into its second group, which has no weight decay.
bool TrainerExemptsFromDecay(const NamedWeight& weight);

// The key of a dropout rate above 0 in the model's config, or "".
std::string DropoutSetting(const TrainerFiles& files);

// The id of the padding token, if a table of so many rows is the vocabulary's.
std::optional<int64_t> PaddingToken(const TrainerFiles& files, int64_t rows);

// The name under which the model has its token table a second time, and which the weights' file leaves out; or "".
std::string TiedHeadName(const TrainerFiles& files, const NamedWeight& table);

}  // namespace onnx_resume::torch
