// Runs that differ only in their state: the initializers that a step assigns to.
#pragma once

#include <set>

#include "onnx_ext/model.h"

namespace onnx_resume {

// The model must have passed ValidateTraining.
std::set<std::string> StateNames(const Model& model);

// With other values for some of its initializers. Their names and shapes are checked, and they are cast.
Model WithState(Model model, const std::vector<NamedTensor>& state);

// With the whole state as a loop over the lowered step has it: under the names of the step's inputs or of its outputs,
// and in the run's own types.
Model WithStepState(Model model, const std::vector<NamedTensor>& state);

// It no longer depends on borrowed memory, or on a file that may change.
Model WithOwnMemory(Model model);

// Whether both have the same nodes and bindings, and initializers of the same names, types and shapes.
bool HaveSameGraphs(Model a, Model b);

}  // namespace onnx_resume
