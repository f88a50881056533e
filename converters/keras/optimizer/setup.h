// A Keras optimizer's config, of any generation, in the Run's terms.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "converters/config/config.h"
#include "converters/keras/dialect.h"
#include "optimizers/run.h"

namespace onnx_resume::keras {

struct OptimizerClass;

// One optimizer without its state.
struct KerasOptimizer {
  const OptimizerClass* type = nullptr;
  Generation generation = Generation::kKeras3;
  Group group = {};
  std::vector<Spec> steps = {};
  std::string wrapper_slot = {};  // Of an Addons wrapper around it.

  // Regular expressions on the names of weights.
  std::vector<std::string> without_decay = {};
  std::vector<std::string> without_trust_ratio = {};
  // Muon's: the group of the weights that it leaves to AdamW, and the paths of the matrices among them.
  std::optional<Group> other_group = {};
  std::vector<std::string> in_other_group = {};

  // Inside a MultiOptimizer: the names of its weights in Addons, or expressions on their paths in Keras 3.
  std::vector<std::string> members = {};
};

struct OptimizerSetup {
  enum class Routing : uint8_t { kSingle, kByName, kByPath };

  std::vector<KerasOptimizer> optimizers;
  size_t default_optimizer = 0;
  Routing routing = Routing::kSingle;
  std::optional<LossScale> loss_scale = {};
  bool keras3_scale_wrapper = false;
  std::vector<std::string> evidence = {};
};

// What is known apart from the config. A config's own signs count only if `generation` is absent.
struct OptimizerContext {
  Dialect dialect;
  std::optional<Generation> generation = {};
};

// A name, or a serialized optimizer.
OptimizerSetup ReadOptimizer(const Json& serialized, const OptimizerContext& context);

// Keras 3's own wrapper, which it adds by itself under mixed_float16.
void WrapInDefaultLossScale(OptimizerSetup& setup);

}  // namespace onnx_resume::keras
