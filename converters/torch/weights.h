// What a state dict does not say about its tensors: which are tied, and which are buffers.
#pragma once

#include "converters/config/options.h"
#include "converters/torch/checkpoint.h"
#include "optimizers/run.h"

namespace onnx_resume::torch {

bool IsRunningStatistic(const NamedWeight& weight);

// A state dict does not mark its buffers, so this is true for all but the usual ones.
bool MayBeParameter(const NamedWeight& weight);

// Moving a state dict to the CPU, or saving it in pieces, makes a tied weight into equal copies.
void TieEqualCopies(Checkpoint& checkpoint);

// The initializers of a model that are not constants, by their names and uses, or that `train` names.
std::vector<NamedWeight> WeightsOfGraph(const SourceGraph& source, Globs& train);

// A graph that was exported without its parameters has them as inputs.
void FillInputs(SourceGraph& source, const std::vector<NamedWeight>& weights);

// Then the table has no padding_idx.
bool EachRowHasHadGradients(const Parameter& table);

// The row of a table that has never had a gradient although it is all zeros, as only a padding_idx is; or else
// `suggested`, if that row has never had one.
std::optional<int64_t> FindPaddingRow(const Parameter& table, std::optional<int64_t> suggested);

}  // namespace onnx_resume::torch
