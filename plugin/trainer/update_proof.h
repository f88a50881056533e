// Proves that a host's own update is the one that it has described.
#pragma once

#include <absl/functional/function_ref.h>

#include "optimizers/run.h"

namespace onnx_resume {

// Takes one step in place, after `step` earlier ones. The tensors are row-major, and have the names that a run gives
// them, with "gradient/<weight>" among them.
using HostUpdate = absl::FunctionRef<void(int64_t step, const std::vector<NamedTensor>& tensors)>;

// Both step a corner of each weight, from the real state. Returns a sentence for the record, or refuses.
std::string ProveUpdate(Run run, HostUpdate update);

}  // namespace onnx_resume
