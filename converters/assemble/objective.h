// What is minimized: a loss for each output, weighted and summed.
#pragma once

#include <functional>

#include "base/json.h"
#include "onnx_ext/run/network.h"

namespace onnx_resume {

// One value serves every output. A list goes by position, and a dict by the output's key or else its layer's name.
struct Objective {
  Json loss;
  Json loss_weights = {};
  Json weighting = {};  // As in ExportOptions.

  // From a loss alone, or from {"loss": ..., "loss_weights": ...}.
  static Objective From(const Json& given);
};

struct OutputName {
  std::string key;  // In a dict of outputs.
  std::string layer;

  const std::string& name() const { return key.empty() ? layer : key; }
};

// Whether it is one loss, and not a list or a dict of them.
bool IsSingleLoss(const Json& loss);

// `loss_of` declares the target under the name that it is given.
Value TotalLoss(const Objective& objective, const std::vector<OutputName>& outputs, const Values& penalties,
                GraphBuilder& builder,
                const std::function<Value(size_t output, const Json& loss, const std::string& target)>& loss_of);

// How the loss depends on each parameter.
enum class Use : uint8_t { kUnused, kDense, kLookupOnly };

// Also forgets the lookups that the loss does not read, since they have no gradient to add.
std::vector<Use> UsesOf(Network& network);

}  // namespace onnx_resume
