// What can be said of a standard training file that another program wrote.
#pragma once

#include "onnx_ext/model.h"
#include "optimizers/run.h"

namespace onnx_resume {

struct ForeignRun {
  Run run;
  // Whether its groups, and statistics that the forward pass moves, are all that a step changes.
  bool rules_say_all = false;
  // The state that grows by 1 with each step, and its present value.
  std::map<std::string, int64_t> counters = {};
};

// From its standard optimizer nodes.
ForeignRun DescribeForeign(const Model& model);

// Whether it has an initialization graph, and only zeros hold the place of what that gives.
bool AwaitsInitialization(const Model& model);

}  // namespace onnx_resume
