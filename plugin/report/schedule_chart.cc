#include "plugin/report/schedule_chart.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <cmath>

#include "optimizers/schedules.h"
#include "plugin/report/markup.h"

namespace onnx_resume::report {
namespace {

constexpr double kLeft = 70;
constexpr double kRight = 770;
constexpr double kTop = 28;
constexpr double kBottom = 228;
constexpr int64_t kSamples = 700;
constexpr size_t kColors = 6;
constexpr size_t kMostCurves = 24;
constexpr double kLongestRun = 1e12;

// Groups that have the same schedule share one.
struct Curve {
  const Scheduled* number;
  const Group* group;
  int64_t count;  // Of its optimizer.
  std::vector<std::string> names;
};

// The value in the update that follows `step` batches.
double ValueAfter(const Run& run, const Curve& curve, int64_t step) {
  const Optimizer counted{.count = std::max<int64_t>(curve.count + step - run.step, 0)};
  return ValueAt(*curve.number, std::max<int64_t>(ScheduleCount({.step = step}, counted, *curve.group), 0));
}

// The count by which a schedule has shown its course.
double SpanOf(const Spec& schedule) {
  const bool repeats = schedule.kind.ends_with("restarts") || schedule.kind == "cyclic" || schedule.Is("cycle", true) ||
                       schedule.kind == "exponential" || schedule.kind.starts_with("inverse");
  const double period =
      schedule.Has("period") ? static_cast<double>(schedule.Integer("period")) : schedule.NumberOr("steps", 0);
  double span = schedule.NumberOr("warmup_steps", 0) + period * (repeats ? 3 : 1);
  if (schedule.Has("boundaries") && !schedule.Numbers("boundaries").empty())
    span = 1.1 * std::ranges::max(schedule.Numbers("boundaries"));
  if (schedule.kind == "table") span = static_cast<double>(schedule.Numbers("values").size());
  // It is over once it is flat, as far as a few counts show.
  for (int64_t count = 1; schedule.kind == "formula" && count < 1'000'000; count += 1 + count / 4) {
    if (ValueAt({1, {schedule}}, count) != ValueAt({1, {schedule}}, count + 1 + count / 4))
      span = 1.25 * static_cast<double>(count);
  }
  return schedule.Has("stop") ? static_cast<double>(schedule.Integer("stop"))
                              : static_cast<double>(schedule.Integer("start")) + span;
}

int64_t LastStep(const Run& run, const std::vector<Curve>& curves) {
  const auto now = static_cast<double>(run.step);
  double last = 0;
  for (const Curve& curve : curves) {
    const Clock& clock = curve.group->clock;
    const auto shown = static_cast<double>(ScheduleCount(run, {.count = curve.count}, *curve.group));
    const double pace = static_cast<double>(clock.period) / static_cast<double>(std::max<int64_t>(clock.stride, 1));
    for (const Spec& schedule : curve.number->schedules) last = std::max(last, now + (SpanOf(schedule) - shown) * pace);
  }
  return static_cast<int64_t>(std::clamp(last >= now ? 1.05 * last : 2 * now, 10.0, kLongestRun));
}

// 1, 2 or 5 times a power of ten, which makes about five ticks.
double TickOf(double range) {
  const double power = std::pow(10, std::floor(std::log10(range / 4)));
  const double ratio = range / 4 / power;
  return power * (ratio < 1.5 ? 1 : ratio < 3.5 ? 2 : ratio < 7.5 ? 5 : 10);
}

class Chart {
 public:
  Chart(const Run& run, std::vector<Curve> curves)
      : run_(run), curves_(std::move(curves)), last_step_(LastStep(run, curves_)) {
    for (int64_t i = 0; i <= kSamples; ++i) steps_.push_back(last_step_ * i / kSamples);
    steps_.insert(std::ranges::lower_bound(steps_, run.step), run.step);
    steps_.erase(std::ranges::unique(steps_).begin(), steps_.end());
    for (size_t i = 0; i < std::min(curves_.size(), kMostCurves); ++i) {
      std::vector<double>& values = values_.emplace_back();
      for (const int64_t step : steps_) {
        if (!std::isfinite(values.emplace_back(ValueAfter(run, curves_[i], step)))) continue;
        low_ = std::min(low_, values.back());
        high_ = std::max(high_, values.back());
      }
    }
    high_ = high_ > low_ ? high_ + (high_ - low_) / 12 : 1;
  }

  std::string Figure(const std::string& title) const {
    std::string svg = Axes();
    std::string legend;
    for (size_t i = 0; i < values_.size(); ++i) {
      const double now = ValueAfter(run_, curves_[i], run_.step);
      std::string points;
      for (size_t k = 0; k < steps_.size(); ++k) {
        if (std::isfinite(values_[i][k])) absl::StrAppendFormat(&points, "%.2f,%.2f ", X(steps_[k]), Y(values_[i][k]));
      }
      absl::StrAppendFormat(&svg, R"(<g class="c%d"><polyline points="%s"/>)", i % kColors, points);
      if (std::isfinite(now))
        absl::StrAppendFormat(&svg, R"(<circle cx="%.2f" cy="%.2f" r="4.5"/>)", X(run_.step), Y(now));
      svg += "</g>\n";
      absl::StrAppendFormat(&legend, R"(<li><i class="c%d"></i>%s: <b>%g</b> now</li>)", i % kColors,
                            Escaped(absl::StrJoin(curves_[i].names, ", ")), now);
    }
    if (curves_.size() > kMostCurves)
      absl::StrAppend(&legend, "<li>", curves_.size() - kMostCurves, " more are not drawn</li>");
    return absl::StrFormat(R"(<figure><h3>%1$s</h3><svg viewBox="0 0 800 270" role="img" aria-label="%1$s by step">)"
                           "\n%2$s</svg><ul>%3$s</ul></figure>\n",
                           Escaped(title), svg, legend);
  }

 private:
  double X(int64_t step) const {
    return kLeft + (kRight - kLeft) * static_cast<double>(step) / static_cast<double>(last_step_);
  }
  double Y(double value) const { return kBottom - (kBottom - kTop) * (value - low_) / (high_ - low_); }

  std::string Axes() const {
    std::string svg;
    const auto label = [&](double x, double y, const char* anchor, const absl::AlphaNum& text) {
      absl::StrAppendFormat(&svg, R"(<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>)", x, y, anchor, text.Piece());
    };
    const double tick = TickOf(high_ - low_);
    for (auto i = static_cast<int>(std::ceil(low_ / tick)); i * tick <= high_; ++i) {
      absl::StrAppendFormat(&svg, R"(<path class="grid" d="M%g %.2fH%g"/>)", kLeft, Y(i * tick), kRight);
      label(kLeft - 8, Y(i * tick) + 4, "end", i * tick);
    }
    const auto stride = static_cast<int64_t>(TickOf(static_cast<double>(last_step_)));
    for (int64_t step = 0; step <= last_step_; step += stride) label(X(step), kBottom + 18, "middle", step);
    label((kLeft + kRight) / 2, kBottom + 36, "middle", "step");
    absl::StrAppendFormat(&svg, R"(<path class="now" d="M%.2f %gV%g"/>)", X(run_.step), kTop - 6, kBottom);
    label(X(run_.step), kTop - 12, "middle", absl::StrCat("step ", run_.step));
    return svg + "\n";
  }

  const Run& run_;
  std::vector<Curve> curves_;
  int64_t last_step_;
  std::vector<int64_t> steps_;
  std::vector<std::vector<double>> values_;
  double low_ = 0;
  double high_ = 0;
};

}  // namespace

std::string ScheduleCharts(const Run& run) {
  std::map<std::string, std::vector<Curve>> charts;
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Group& group : optimizer.groups) {
      const auto add = [&](const std::string& title, const Scheduled& number) {
        std::vector<Curve>& curves = charts[title];
        auto same = std::ranges::find_if(curves, [&](const Curve& curve) {
          return *curve.number == number && curve.group->clock == group.clock && curve.count == optimizer.count;
        });
        (same == curves.end() ? curves.emplace_back(&number, &group, optimizer.count) : *same)
            .names.push_back(group.name);
      };
      add("Learning rate", group.rate);
      if (group.decay && !group.decay->amount.schedules.empty()) add("Weight decay", group.decay->amount);
      for (const auto& [key, number] : group.scheduled_settings) add(key, number);
    }
  }
  std::string figures;
  for (const auto& [title, curves] : charts) figures += Chart(run, curves).Figure(title);
  return figures;
}

}  // namespace onnx_resume::report
