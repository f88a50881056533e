// The schedule of a library that has schedulers of its own, and that steps them in its own way.
#pragma once

#include <functional>

#include "converters/assemble/export_options.h"
#include "converters/config/schedule_origin.h"

namespace onnx_resume::torch {

struct ScheduleQuery {
  const Json& groups;
  std::optional<int64_t> updates;  // If the optimizer counts them.
  const ExportOptions& options;
  Run& run;
};

struct LibrarySchedule {
  // For each group. There are no rates if a question is open, and no momenta if the schedule leaves those alone.
  std::vector<Scheduled> rates = {};
  std::vector<Scheduled> momenta = {};
  Clock clock = {};
  ScheduleOrigin origin = {};
};

// It may set the run's step. What it refuses as unsupported becomes a question for --schedule.
using LibraryScheduler = std::function<LibrarySchedule(const ScheduleQuery&)>;

// Our float32 curve against torch's double one.
bool IsAt(const Scheduled& rate, int64_t position, double stored);
// Whether the groups have the learning rates of that position.
bool AreAt(const std::vector<Scheduled>& rates, int64_t position, const Json& groups);
[[noreturn]] void RefuseOtherRate(const std::vector<Scheduled>& rates, int64_t position, const Json& groups);

OpenQuestion QuestionOnEpochLength();

}  // namespace onnx_resume::torch
