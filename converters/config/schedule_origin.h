// What the source calls a schedule, kept for `inspect`. No step depends on it.
#pragma once

#include <optional>

#include "optimizers/run.h"

namespace onnx_resume {

struct ScheduleOrigin {
  std::string call;        // As in "StepLR(step_size=30, gamma=0.1)".
  int64_t known_from = 0;  // Before this step, the value may have been another.
};

// The name with the arguments as Python has them. An argument may be a call itself: {"name": ..., "kwargs": ...}.
std::string CallText(const Json& call);

// A note belongs to the schedules with their settings, so it lapses when those are edited.
void NoteOrigin(const Scheduled& scheduled, const ScheduleOrigin& origin, Source& source);
std::optional<ScheduleOrigin> NotedOrigin(const Scheduled& scheduled, const Source& source);

}  // namespace onnx_resume
