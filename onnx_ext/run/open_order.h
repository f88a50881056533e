// A run whose checkpoint does not show which of several weights of one shape has which optimizer state.
#pragma once

#include "onnx_ext/model.h"
#include "optimizers/run.h"

namespace onnx_resume {

// It never holds, so no executor takes a step until the order is settled.
Check OpenOrderCheck();
bool HasOpenOrder(const Run& run);
void RequireSettledOrder(const Run& run);

// Within each group, gives the state to the weights of each shape in the order of `names`. Returns, for each weight
// that held state, the one that now holds it.
std::map<size_t, size_t> SettleOrder(const Strings& names, Run& run);

}  // namespace onnx_resume
