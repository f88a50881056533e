#pragma once

#include <set>

#include "converters/config/schedule_origin.h"

namespace onnx_resume {

// The schedules of a run in the words of the framework that it came from.
class ScheduleNames {
 public:
  explicit ScheduleNames(const Run& run);

  // The call is empty for a number without a schedule.
  ScheduleOrigin Of(const Group& group, const Scheduled& scheduled) const;
  // Whether the learning rate waits for metrics, under ReduceLROnPlateau.
  bool FollowsMetrics(const Group& group) const { return under_plateau_.contains(&group); }

 private:
  const Run& run_;
  std::map<const Group*, std::string> from_layout_;
  std::set<const Group*> under_plateau_;
};

}  // namespace onnx_resume
