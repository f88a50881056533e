#pragma once

#include <set>

#include "optimizers/run.h"

namespace onnx_resume {

// Where to compare an optimizer with another, in batches from now: ever further by the factor `growth`, and around
// each count that its schedules and steps name. None lies beyond what its schedules know.
std::set<int64_t> FutureSteps(const Run& run, const Optimizer& optimizer, double growth);

// What the group's clock shows that many batches from now.
int64_t ScheduleCountAhead(const Run& run, const Optimizer& optimizer, const Group& group, int64_t ahead);

}  // namespace onnx_resume
