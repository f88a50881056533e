// A run without its update: the model, the loss, the statistics and the checks.
#pragma once

#include <absl/container/flat_hash_set.h>

#include <memory>

#include "onnx_ext/model.h"
#include "onnx_ext/run/network.h"

namespace onnx_resume {

// Drops the nodes after the gradients that `needed` does not depend on, and the outputs and state that go with them.
void PruneUpdate(Graph& algorithm, absl::flat_hash_set<std::string> needed);

// Only the statistics change in its step. The trained weights stay state, each bound to itself.
Model WithoutUpdate(Model model, const Run& run);

void KeepNoiseSettings(const Model& model, Network& network);

// The network that the run's model was built from, so that it can be built again with another optimizer.
std::unique_ptr<Network> NetworkOf(const Model& model, const Run& run);

}  // namespace onnx_resume
