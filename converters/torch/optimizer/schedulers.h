// PyTorch's schedulers, from their state dicts, and transformers' by name.
#pragma once

#include "converters/config/stock_class.h"
#include "optimizers/run.h"

namespace onnx_resume::torch {

// What a scheduler does to one group, from `last_epoch` 0 on.
struct Curve {
  // How it would go on from a rate that something else has changed.
  enum class Kind : uint8_t {
    kMultiplies,  // By the same factors.
    kCosine,      // Down to the same minimum.
    kSets,        // By overwriting it.
    kHolds,       // It waits for metrics that we do not have.
    kUnknown,     // Its formula is code.
  };

  Kind kind = Kind::kMultiplies;
  Scheduled rate = {};
  std::optional<Scheduled> momentum = {};
};

struct SchedulerCall;
// A row has arguments if the state is just those. It has a kind if it is written for that schedule of other dialects.
struct SchedulerClass : StockClass {
  std::vector<std::string_view> signs;  // Keys that only this class has among those after it in the table.
  Curve (*read)(const SchedulerCall&);
};
const std::vector<SchedulerClass>& SchedulerClasses();
const SchedulerClass* RecognizeScheduler(const Json& state);

// How often the scheduler has been stepped.
int64_t PositionOf(const Json& state);

// `options` are those of the group, which is number `index` of its optimizer.
// A scheduler that is given fractional epochs is read as one that is stepped `ticks` times in each.
Curve ReadScheduler(const Json& state, const Json& options, size_t index, int64_t ticks = 1);

// The state of a scheduler that was just made, from {"name": ..., "kwargs": ...}. Null if the name is not torch's.
Json NewSchedulerState(const Json& call, const Json& groups);

// The state after stepping on to `position`, where the groups have these rates.
void AdvanceScheduler(Json& state, int64_t position, const Json& rates);

// One of transformers' schedules. `peak` is the rate that the optimizer was made with.
std::vector<Spec> NamedSchedule(const Json& call, double peak);
std::string NamedScheduleKinds();
// The same call with the names that transformers gives the function and its arguments. Any other call stays as it is.
Json CallOfNamedSchedule(const Json& call);

Spec Ramp(double from, double to, double steps, const char* shape = "line");
// Limits a schedule to the counts from `start` and before `stop`, if that is given.
Spec Confined(Spec schedule, int64_t start, std::optional<int64_t> stop = {});

}  // namespace onnx_resume::torch
