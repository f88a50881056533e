#include "plugin/report/schedule_chart.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "converters/config/options.h"
#include "converters/name_schedule.h"
#include "optimizers/schedules.h"
#include "plugin/report/markup.h"
#include "plugin/report/schedule_trace.h"

namespace onnx_resume::report {
namespace {

// The lines are stretched to the width of the page, and the text is not. Heights are in pixels.
constexpr int64_t kColumns = 700;
constexpr double kTop = 28;
constexpr double kBottom = 228;
constexpr size_t kMostCurves = 24;
constexpr double kLongestRun = 1e12;

// Groups that have the same schedule share one.
struct Curve {
  const Scheduled* number;
  const Group* group;
  int64_t count;  // Of its optimizer.
  int64_t known_from;
  bool follows_metrics;
  std::vector<std::string> names = {};
};

// What the schedules see in the update that follows `step` batches.
int64_t CountAfter(const Run& run, const Curve& curve, int64_t step) {
  const Optimizer counted{.count = std::max<int64_t>(curve.count + step - run.step, 0)};
  return std::max<int64_t>(ScheduleCount({.step = step}, counted, *curve.group), 0);
}

// The steps from `first` to `last` at which the run knows the value.
std::pair<int64_t, int64_t> KnownSteps(const Run& run, const Curve& curve, int64_t first, int64_t last) {
  const auto first_with_count = [&](int64_t count) {
    const auto steps = std::views::iota(first, last + 1);
    const auto is_before = [&](int64_t step) { return CountAfter(run, curve, step) < count; };
    return first + static_cast<int64_t>(std::ranges::partition_point(steps, is_before) - steps.begin());
  };
  int64_t begin = std::max(first, curve.known_from);
  for (const Spec& schedule : curve.number->schedules) {
    if (schedule.kind == "table") begin = std::max(begin, first_with_count(schedule.Integer("start")));
  }
  const int64_t end = first_with_count(curve.number->known_before.value_or(INT64_MAX)) - 1;
  return {std::min(begin, run.step), std::max(end, run.step)};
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

std::string StepText(int64_t step, int64_t tick) {
  for (const auto& [unit, letter] : {std::pair(1'000'000'000, "G"), {1'000'000, "M"}, {1000, "k"}}) {
    if (step >= unit && tick >= unit / 10) return absl::StrFormat("%.12g%s", static_cast<double>(step) / unit, letter);
  }
  return absl::StrCat(step);
}

// Many curves, as under layer-wise decay, go through the hues in their order, with neighbours light and dark in turn.
std::string ColorOf(size_t index, size_t count) {
  static constexpr std::array kFew = {"#2f7ed8", "#e07b00", "#1a9c6b", "#c9509b", "#8064d6", "#8c8c2a"};
  if (count <= kFew.size()) return kFew.at(index);
  return absl::StrFormat("hsl(%d 75%% %d%%)", 300 * index / (count - 1), index % 2 == 0 ? 38 : 58);
}

class Chart {
 public:
  Chart(const Run& run, const std::vector<Curve>& curves, int64_t first, int64_t last)
      : run_(run), first_(first), last_(last), undrawn_(curves.size() - std::min(curves.size(), kMostCurves)) {
    for (size_t i = 0; i < curves.size() - undrawn_; ++i) {
      const Curve& curve = curves[undrawn_ == 0 ? i : i * (curves.size() - 1) / (kMostCurves - 1)];
      const auto [begin, end] = KnownSteps(run, curve, first, last);
      const auto value_at = [&](int64_t step) { return ValueAt(*curve.number, CountAfter(run, curve, step)); };
      Line& line = lines_.emplace_back(&curve, TraceOf(value_at, begin, end, kColumns), value_at(run.step));
      std::erase_if(line.trace.points, [](const Trace::Point& point) { return !std::isfinite(point.value); });
      for (const auto& [step, value] : line.trace.points) {
        low_ = std::min(low_, value);
        high_ = std::max(high_, value);
      }
      lacks_past_ |= begin > first;
      lacks_future_ |= end < last;
    }
    high_ = high_ > low_ ? high_ + (high_ - low_) / 12 : 1;
  }

  // In how many columns a line turns, at most.
  int64_t turns() const {
    return std::ranges::max(lines_ | std::views::transform([](const Line& line) { return line.trace.turns; }));
  }

  std::string Figure(const std::string& title) const {
    std::string lines;
    std::string marks;
    std::string legend;
    for (size_t i = 0; const auto& [curve, trace, now] : lines_) {
      const std::string color = absl::StrCat("style=\"color: ", ColorOf(i++, lines_.size()), "\"");
      std::string points;
      for (const auto& [step, value] : trace.points) absl::StrAppendFormat(&points, "%.3f,%.2f ", X(step), Y(value));
      absl::StrAppendFormat(&lines, "<polyline %s%s points=\"%s\"/>\n", color,
                            curve->follows_metrics ? " class=\"unsure\"" : "", points);
      if (std::isfinite(now))
        absl::StrAppendFormat(&marks, R"(<circle %s cx="%.3f%%" cy="%.2f" r="4.5"/>)", color, X(run_.step), Y(now));
      absl::StrAppendFormat(&legend, "<li><i %s></i>%s: <b>%g</b> now</li>", color, Escaped(SomeOf(curve->names)), now);
    }
    return absl::StrFormat(R"(<figure><h3>%1$s</h3><svg height="270" role="img" aria-label="%1$s by step">%2$s)"
                           R"(<svg viewBox="0 0 100 270" preserveAspectRatio="none">%3$s</svg>%4$s</svg>)"
                           "<ul>%5$s</ul><figcaption>%6$s</figcaption></figure>\n",
                           Escaped(title), Axes(), lines, marks, legend, Caption());
  }

 private:
  struct Line {
    const Curve* curve;
    Trace trace;
    double now;
  };

  // In percent.
  double X(int64_t step) const {
    return 100 * static_cast<double>(step - first_) / static_cast<double>(last_ - first_);
  }
  double Y(double value) const { return kBottom - (kBottom - kTop) * (value - low_) / (high_ - low_); }

  std::string Caption() const {
    std::vector<std::string> sentences;
    if (lacks_past_) sentences.emplace_back("Earlier values are not recorded.");
    if (lacks_future_) sentences.emplace_back("The schedule is not known beyond the end of its line.");
    if (std::ranges::any_of(lines_, [](const Line& line) { return line.curve->follows_metrics; }))
      sentences.emplace_back("The dashed line holds until ReduceLROnPlateau lowers the learning rate.");
    if (undrawn_ > 0) sentences.push_back(absl::StrCat(undrawn_, " more schedules are not drawn."));
    return absl::StrJoin(sentences, " ");
  }

  std::string Axes() const {
    std::string svg;
    const auto label = [&](double x, double y, const char* anchor, const absl::AlphaNum& text) {
      absl::StrAppendFormat(&svg, R"(<text x="%.1f%%" y="%.1f" text-anchor="%s">%s</text>)", x, y, anchor,
                            text.Piece());
    };
    const double tick = TickOf(high_ - low_);
    for (auto i = static_cast<int>(std::ceil(low_ / tick)); i * tick <= high_; ++i) {
      absl::StrAppendFormat(&svg, R"(<line class="grid" x2="100%%" y1="%1$.2f" y2="%1$.2f"/>)", Y(i * tick));
      label(-1, Y(i * tick) + 4, "end", i * tick);
    }
    // The steps of a close-up have many digits.
    const auto stride =
        std::max<int64_t>(std::llround(TickOf(static_cast<double>(last_ - first_) * (first_ > 0 ? 2 : 1.2))), 1);
    for (int64_t step = (first_ + stride - 1) / stride * stride; step <= last_; step += stride)
      label(X(step), kBottom + 18, "middle", StepText(step, stride));
    label(50, kBottom + 36, "middle", "step");
    const double now = X(run_.step);
    absl::StrAppendFormat(&svg, R"(<line class="now" x1="%1$.3f%%" x2="%1$.3f%%" y1="%2$g" y2="%3$g"/>)", now, kTop - 6,
                          kBottom);
    label(now, kTop - 12, now > 85 ? "end" : "middle", absl::StrCat("step ", run_.step));
    return svg + "\n";
  }

  const Run& run_;
  int64_t first_;
  int64_t last_;
  size_t undrawn_;
  std::vector<Line> lines_;
  double low_ = 0;
  double high_ = 0;
  bool lacks_past_ = false;
  bool lacks_future_ = false;
};

// Cycles that are too dense to tell apart fill a band, and get a close-up around the present step.
std::string FiguresOf(const Run& run, const std::vector<Curve>& curves, const std::string& title) {
  constexpr int64_t kMostTurns = 60;
  constexpr int64_t kTurnsInCloseUp = 12;
  const int64_t last = std::max(LastStep(run, curves), run.step);
  const Chart whole(run, curves, 0, last);
  if (whole.turns() <= kMostTurns) return whole.Figure(title);
  const auto around = [&](const std::vector<Curve>& drawn, int64_t reach) {
    return Chart(run, drawn, std::max<int64_t>(run.step - reach, 0), run.step + reach);
  };
  // With a few steps in each column, every turn counts.
  int64_t reach = kColumns * 2;
  const std::vector<Curve> first = {curves[0]};
  while (reach < last / 16 && around(first, reach).turns() < kTurnsInCloseUp) reach *= 8;
  reach = std::max<int64_t>(reach * kTurnsInCloseUp / std::max(around(first, reach).turns(), kTurnsInCloseUp), 5);
  return whole.Figure(title) + around(curves, reach).Figure(title + ", around this step");
}

}  // namespace

std::string ScheduleCharts(const Run& run) {
  // Steps this large would overflow, and are no real run's.
  if (static_cast<double>(run.step) > kLongestRun) return "";
  const ScheduleNames names(run);
  std::map<std::string, std::vector<Curve>> charts;
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Group& group : optimizer.groups) {
      const auto add = [&](const std::string& title, const Scheduled& number) {
        std::vector<Curve>& curves = charts[title];
        auto same = std::ranges::find_if(curves, [&](const Curve& curve) {
          return *curve.number == number && curve.group->clock == group.clock && curve.count == optimizer.count;
        });
        if (same == curves.end()) {
          // A momentum or a weight decay has the past of the learning rate that it moves with.
          const int64_t known_from = names.Of(group, group.rate.schedules.empty() ? number : group.rate).known_from;
          same = curves.insert(same, {&number, &group, optimizer.count, known_from, names.FollowsMetrics(group)});
        }
        same->names.push_back(group.name);
      };
      add("Learning rate", group.rate);
      if (group.decay && !group.decay->amount.schedules.empty()) add("Weight decay", group.decay->amount);
      for (const auto& [key, number] : group.scheduled_settings) add(key, number);
    }
  }
  std::string figures;
  for (const auto& [title, curves] : charts) figures += FiguresOf(run, curves, title);
  return figures;
}

}  // namespace onnx_resume::report
