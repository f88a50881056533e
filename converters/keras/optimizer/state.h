// Puts a checkpoint's counts and slots into a Run.
#pragma once

#include "converters/keras/formats/checkpoint.h"
#include "converters/keras/optimizer/groups.h"

namespace onnx_resume::keras {

// Whether the name of a slot holds that of a weight, as it does in most HDF5 files and bundles.
bool NamesWeight(const std::string& slot, const std::string& weight);

// The run must have its optimizers already. Stored hyperparameters overrule those of the config.
void RestoreState(const Checkpoint& checkpoint, const OptimizerSetup& setup, const std::vector<TrainedWeight>& weights,
                  Run& run);

}  // namespace onnx_resume::keras
