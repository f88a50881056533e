// A lowered model in a small set of operators, for runtimes and devices that have no more.
#pragma once

#include <set>

#include "onnx_ext/model.h"

namespace onnx_resume {

const std::set<std::string>& PortableOperators();

// With those of its subgraphs.
std::set<std::string> OperatorsOf(const Model& model);

// The same inputs and outputs. An operator that has no other form stays.
Model Portable(Model lowered);

// Says which operators are not portable, and what would help. Empty if all are.
std::string ObstaclesToPortability(const Model& model);

}  // namespace onnx_resume
