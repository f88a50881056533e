// An optimizer's config in neutral terms: what every dialect is read into and written from.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "converters/config/stock_class.h"
#include "optimizers/run.h"

namespace onnx_resume {

struct Recipe {
  Group group;
  std::vector<Spec> steps = {};
  std::optional<LossScale> loss_scale = {};
  // Each way in which the result will train differently from the source. Readers and writers add to it.
  std::vector<std::string> differences = {};
  bool nadam_product_per_weight = false;  // As in a compiled Keras 2 step.
  std::string_view target = {};           // The dialect that is being written, as differences name it.

  void Differs(const std::string& difference);
  const Spec& rule() const { return group.rule; }
  bool has_constant_rate() const { return group.rate.schedules.empty(); }

  // As StockClass::Write, with a difference for each setting that is lost.
  Json Write(const StockClass& type, const Spec& spec, double* rate = nullptr);
  // The amount of decay of the target's kind: the same decay if there is such an amount, or else the closest.
  double DecayAs(const std::string& kind);
  void Drop(std::string_view what);
  [[noreturn]] void RefuseRule() const;
};

// A stock class or function with its keyword arguments, as the torch and optax dialects list them.
Json Call(std::string_view name, Json kwargs);

// Two groups like `like`, of which the second has no weight decay. An empty one is left out.
std::vector<Group> GroupsByDecay(Group like, const std::vector<size_t>& decayed, const std::vector<size_t>& exempt);

// Whether a Recipe says all about the run: one group, on the optimizer's own count, with nothing particular to a
// weight.
bool HasOnePlainGroup(const Run& run);

}  // namespace onnx_resume
