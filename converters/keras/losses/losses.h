// Keras's losses, as Keras computes them.
#pragma once

#include <string>
#include <vector>

#include "converters/config/config.h"
#include "converters/keras/model/tracer.h"

namespace onnx_resume::keras {

inline constexpr double kEpsilon = 1e-7;

// One output's loss, before it is reduced.
struct LossCall {
  Config config;
  const Dialect& dialect;
  Flow prediction;
  Network& network;
  Run& run;
  Value y = {};
  Value kept = {};  // Set by a loss that leaves out some of its values.

  Value p() const { return prediction.value; }
};

struct LossEntry {
  // The target is like the prediction, or holds integers: a class for each row, or a padded sequence of classes.
  enum class Target : uint8_t { kValues, kClasses, kSequence };

  std::string_view name;
  std::vector<std::string_view> aliases;
  Value (*compute)(LossCall&);
  Target target = Target::kValues;
};

const std::vector<LossEntry>& Losses();

Value CategoricalCrossentropy(LossCall& call);
Value SparseCategoricalCrossentropy(LossCall& call);
Value BinaryCrossentropy(LossCall& call);
Value BinaryFocalCrossentropy(LossCall& call);
Value CategoricalFocalCrossentropy(LossCall& call);
Value GeneralizedCrossentropy(LossCall& call);
Value Ctc(LossCall& call);

// Declares the target, and any sample weights after it, adds them to the network, and returns the reduced loss.
Value OutputLoss(const Json& loss, const Flow& prediction, const std::string& target_name, const Dialect& dialect,
                 Network& network, Run& run, const Json& weighting = {});

// By name or serialized. `config` is its settings.
const LossEntry& FindLoss(const Json& loss, Config& config);

// As a recent Keras computes it. Nothing for a name that is none of Keras's.
Value LossOnGraphOutput(const Json& loss, Value prediction, const std::string& target, Network& network, Run& run);

// With the logits, if a softmax or a sigmoid made the output.
Flow FlowOfGraphOutput(Value output);

}  // namespace onnx_resume::keras
