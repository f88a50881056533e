// Update rules. Each is written once, in the algebra; dialects differ by named settings.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "optimizers/bound_spec.h"

namespace onnx_resume {

// One parameter's update. A rule replaces `weight` and `slots` with their next values.
struct RuleCall {
  BoundSpec settings;
  Value rate;
  Value count;  // int64: the updates finished before this one.
  Value weight;
  Value gradient;
  std::map<std::string, Value> slots = {};
  // The sums of g*g and of |g| over repeated rows. Absent unless SparseRows::square_before_sum is set.
  Value summed_squares = {};
  Value summed_magnitudes = {};

  bool has_scheduled_settings = false;
  // The state of the whole optimizer, and as "next_<name>" its values after this update.
  std::map<std::string, Value> shared = {};

  Value Squares() const { return summed_squares ? summed_squares : Square(gradient); }
  Value Magnitudes() const { return summed_magnitudes ? summed_magnitudes : Abs(gradient); }
  // The number of this update, from 1.
  Value Time() const { return ToFloat(count + 1); }
};

struct SlotSpec {
  std::string name;
  Shape shape;  // A negative extent stands for any.
  double initial = 0;
  bool starts_as_weight = false;
  DType dtype = DType::kUnknown;  // If so, it is any float, and the rule sees float32.

  bool Fits(const Tensor& tensor) const;
  // Its value in a run that has not begun.
  Tensor Fresh(const Tensor& weight) const;
};

struct RuleEntry {
  std::string_view name;
  DeclaredSettings settings;
  std::vector<SlotSpec> (*slots)(const Spec& rule, const Shape& weight);
  void (*update)(RuleCall& call);
  bool only_matrices = false;
};

const std::vector<RuleEntry>& Rules();

// Applies the rule that the call names, which must be in Rules().
void ApplyRule(RuleCall& call);

// The product of Nadam's momenta over the first `count` updates.
double NadamProduct(const Spec& rule, int64_t count);

}  // namespace onnx_resume
