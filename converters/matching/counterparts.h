#pragma once

#include "base/json.h"
#include "converters/matching/weights.h"
#include "optimizers/run.h"

namespace onnx_resume {

struct DescribedRun {
  Run run;
  Model model = {};  // Its graph is empty where none is known.
  DescribedWeights weights = {};
};

struct Counterpart {
  const Parameter* original;  // Null for a second recurrent bias that the first run lacks, and so has as zeros.
  // The original, with its slots, in the other run's layout.
  Parameter moved;
  const Parameter* other;  // Null if the original has been added to the pair before.
};

// By one way of MatchWeights. Several weights of one run may be the parts of one of the other's, or add up to it.
std::vector<Counterpart> CounterpartsByLinks(const Run& from, const Run& to, const Json& links);

// Pairs the weights of two runs by name, or else as `to_torch` would match a model of one to the other. Of several
// ways it takes the one in which the weights are closest.
std::vector<Counterpart> Counterparts(const DescribedRun& from, const DescribedRun& to);

}  // namespace onnx_resume
