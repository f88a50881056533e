#include "optimizers/future_steps.h"

#include <algorithm>
#include <cmath>

namespace onnx_resume {
namespace {

// Beyond it, float32 no longer tells one count from the next.
constexpr double kFurthest = 0x1p24;

std::vector<double> CountsNamedBy(const Spec& spec) {
  constexpr size_t kMostBoundaries = 64;
  std::vector<double> counts;
  const auto* first = spec.Has("start") ? std::get_if<int64_t>(spec.Find("start")) : nullptr;
  const double start = first ? static_cast<double>(*first) : 0;
  for (const auto& [key, setting] : spec.settings) {
    if (const auto* whole = std::get_if<int64_t>(&setting)) counts.push_back(static_cast<double>(*whole));
    if (const auto* number = std::get_if<double>(&setting); number && *number >= 1) counts.push_back(start + *number);
    if (const auto* list = std::get_if<std::vector<double>>(&setting)) {
      counts.push_back(start + static_cast<double>(list->size()));
      for (size_t i = 0; key == "boundaries" && i < std::min(list->size(), kMostBoundaries); ++i)
        counts.push_back(start + (*list)[i]);
    }
  }
  return counts;
}

}  // namespace

int64_t ScheduleCountAhead(const Run& run, const Optimizer& optimizer, const Group& group, int64_t ahead) {
  return ScheduleCount({.step = run.step + ahead}, {.count = optimizer.count + ahead}, group);
}

std::set<int64_t> FutureSteps(const Run& run, const Optimizer& optimizer, double growth) {
  std::set<int64_t> steps = {0};
  const auto add = [&](double ahead) {
    if (ahead > 0 && ahead < kFurthest) steps.insert(static_cast<int64_t>(ahead));
  };
  for (int power = 0; std::pow(growth, power) < kFurthest; ++power) add(std::pow(growth, power));
  const auto add_around = [&](const Spec& spec, const Clock& clock) {
    const auto now = static_cast<double>(clock.counts_batches ? run.step : optimizer.count);
    const auto stride = static_cast<double>(std::max<int64_t>(clock.stride, 1));
    for (const double count : CountsNamedBy(spec)) {
      for (const double near : {count - 1, count, count + 1})
        add((near * static_cast<double>(clock.period) - static_cast<double>(clock.offset)) / stride - now);
    }
  };
  for (const Spec& step : optimizer.steps) add_around(step, {});
  for (const Group& group : optimizer.groups) {
    std::vector<const Scheduled*> numbers = {&group.rate};
    if (group.decay) numbers.push_back(&group.decay->amount);
    for (const auto& [key, scheduled] : group.scheduled_settings) numbers.push_back(&scheduled);
    for (const Scheduled* number : numbers) {
      for (const Spec& schedule : number->schedules) add_around(schedule, group.clock);
    }
  }
  std::erase_if(steps, [&](int64_t ahead) {
    return std::ranges::any_of(optimizer.groups, [&](const Group& group) {
      return ScheduleCountAhead(run, optimizer, group, ahead) >= group.rate.known_before.value_or(INT64_MAX);
    });
  });
  return steps;
}

}  // namespace onnx_resume
