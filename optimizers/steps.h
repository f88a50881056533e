// What surrounds a rule: steps on the gradients before it, weight decay, and steps on the weights after it.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "optimizers/bound_spec.h"

namespace onnx_resume {

struct Gradient {
  Value values;
  // Set when `values` has one row for each lookup in a table. It adds such rows into the shape of the table.
  std::function<Value(Value rows)> sum_rows = {};

  Value Dense() const { return sum_rows ? sum_rows(values) : values; }
};

// A parameter on its way through an update.
struct Moving {
  Value weight;
  Gradient gradient;
  std::map<std::string, Value> slots;
};

// All the parameters of one optimizer.
struct StepState {
  std::vector<Moving> parameters;
  Value count;    // int64: batches that this optimizer has finished.
  Value updates;  // int64: times that its rule was applied.
  Value applies;  // bool: whether the rule is applied to this batch. Absent means always.
};

struct StepEntry {
  enum class Phase : uint8_t { kBeforeRule, kAfterRule };

  std::string_view name;
  std::string_view effect;  // For the manual.
  DeclaredSettings settings;
  Phase phase;
  void (*apply)(const BoundSpec& settings, StepState& state);
  std::string_view slot = {};  // Of the weight's shape, if the step needs one.
  bool slot_starts_as_weight = false;
};

const std::vector<StepEntry>& Steps();

struct WeightDecayEntry {
  std::string_view name;
  std::string_view effect;
  void (*apply)(Value amount, Value rate, Value& weight, Value& gradient);
};

const std::vector<WeightDecayEntry>& WeightDecays();

// A projection of one weight, applied last.
struct ConstraintEntry {
  std::string_view name;
  std::string_view effect;
  DeclaredSettings settings;
  Value (*apply)(const BoundSpec& settings, Value weight);
};

const std::vector<ConstraintEntry>& Constraints();

}  // namespace onnx_resume
