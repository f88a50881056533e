#include "plugin/report/schedule_trace.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace onnx_resume::report {
namespace {

using Point = Trace::Point;
using ValueAtStep = absl::FunctionRef<double(int64_t)>;

// From `best` up to the nearest peak within the column, or with a negative `sign` down to the nearest trough.
Point Climbed(ValueAtStep value_at, Point best, double sign, int64_t begin, int64_t end) {
  for (int64_t stride = (end - begin) / 2; stride > 0; stride = stride * 3 / 5) {
    for (const int64_t step : {std::max(best.step - stride, begin), std::min(best.step + stride, end)}) {
      if (const double value = value_at(step); sign * value > sign * best.value) best = {step, value};
    }
  }
  return best;
}

}  // namespace

Trace TraceOf(ValueAtStep value_at, int64_t first, int64_t last, int64_t columns) {
  constexpr int64_t kSamples = 7;
  Trace trace{{{first, value_at(first)}}};
  columns = std::min(columns, last - first);
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): the same run gives the same page.
  for (int64_t column = 1; column <= columns; ++column) {
    const int64_t begin = trace.points.back().step;
    const int64_t end = first + (last - first) * column / columns;
    const int64_t parts = std::min(kSamples, end - begin);
    // Two steps at each edge show the slope there. Those between are at random places, since no period fits those.
    std::vector<Point> samples = {trace.points.back(), {begin + 1, value_at(begin + 1)}};
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t from = begin + (end - begin) * part / parts;
      const int64_t to = begin + (end - begin) * (part + 1) / parts;
      const int64_t step = to - static_cast<int64_t>(random()) % (to - from);
      if (step < end) samples.push_back({step, value_at(step)});
    }
    if (end - 1 > samples.back().step) samples.push_back({end - 1, value_at(end - 1)});
    samples.push_back({end, value_at(end)});
    if (!std::ranges::is_sorted(samples, {}, &Point::value) &&
        !std::ranges::is_sorted(samples, std::greater(), &Point::value)) {
      const auto [lowest, highest] = std::ranges::minmax(samples, {}, &Point::value);
      std::array extremes = {Climbed(value_at, lowest, -1, begin, end), Climbed(value_at, highest, 1, begin, end)};
      std::ranges::sort(extremes, {}, &Point::step);
      trace.points.insert(trace.points.end(), extremes.begin(), extremes.end());
      ++trace.turns;
    }
    trace.points.push_back(samples.back());
  }
  return trace;
}

}  // namespace onnx_resume::report
