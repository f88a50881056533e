// Schedules: a rate or a weight decay as a function of the count, computed where the update is.
#pragma once

#include <vector>

#include "optimizers/bound_spec.h"

namespace onnx_resume {

struct ScheduleEntry {
  std::string_view name;
  std::string_view formula;  // For the manual. L is the incoming rate and n the count.
  DeclaredSettings settings;
  Value (*apply)(const BoundSpec& settings, Value rate, Value count);
};

const std::vector<ScheduleEntry>& Schedules();

// Any schedule may be confined to the counts from `start` and before `stop`. It then counts from `start`.
DeclaredSettings ScheduleRange();

// `count` is int64. The hyperparameters are named after `name`.
Value ApplySchedules(const Scheduled& scheduled, const std::string& name, Value count);

// XLA divides by a constant by multiplying with its reciprocal, so some staircases fall one step late.
Scheduled UnderXla(Scheduled scheduled);

// The value for the update that follows `count` finished ones.
double ValueAt(const Scheduled& scheduled, int64_t count);

}  // namespace onnx_resume
