// An optimizer's config in neutral terms: what every dialect is read into and written from.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "converters/config/config.h"
#include "optimizers/run.h"

namespace onnx_resume {

struct Recipe {
  Group group;
  std::vector<Spec> steps = {};
  std::optional<LossScale> loss_scale = {};
  // Each way in which the result will train differently from the source. Readers and writers add to it.
  std::vector<std::string> differences = {};
  bool nadam_product_per_weight = false;  // As in a compiled Keras 2 step.

  void Differs(std::string difference) { differences.push_back(std::move(difference)); }
  const Spec& rule() const { return group.rule; }
  bool has_constant_rate() const { return group.rate.schedules.empty(); }

  // Each of these notes a difference if the target's way is not equivalent. `target` names it in the note.
  void ExpectEpsilonAt(const std::string& place, std::string_view target);
  void ExpectRateInBuffer(bool in_buffer, std::string_view target);
  // The amount of decay of the target's kind: the same decay if there is such an amount, or else the closest.
  double DecayAs(const std::string& kind, std::string_view target);
  // Adagrad's start and epsilon, for a target that has epsilon at `place`.
  std::pair<double, double> AdagradFor(const std::string& place, std::string_view target);
  void Drop(const Spec& spec, std::string_view target);
  [[noreturn]] void RefuseRule(std::string_view target) const;
};

// A stock class or function with its keyword arguments, as the torch and optax dialects list them.
Json Call(std::string_view name, Json kwargs);

struct ConfigDialect {
  std::string_view name;
  Json (*write)(Recipe&);
};
const std::vector<ConfigDialect>& ConfigDialects();

// The dialect is recognised by content.
Recipe ReadRecipe(const Json& source);

// What --optimizer gives for a new run: a registered rule or a class by name, with settings, or any dialect's config.
Recipe RecipeOfOption(const Json& given);

// Two groups like `like`, of which the second has no weight decay. An empty one is left out.
std::vector<Group> GroupsByDecay(Group like, const std::vector<size_t>& decayed, const std::vector<size_t>& exempt);

// Settings that only a checkpoint of one class gives, and that no writer of configs looks at.
bool HasUnconvertibleSetting(const Spec& rule);

// Whether a Recipe says all about the run: one group, on the optimizer's own count, with nothing particular to a
// weight.
bool HasOnePlainGroup(const Run& run);

struct Conversion {
  Json config;
  std::vector<std::string> differences;
};

// The source's dialect is recognised by content. A difference is a refusal, unless `approximate`.
Conversion ConvertConfig(const Json& source, std::string_view target, bool approximate);

}  // namespace onnx_resume
