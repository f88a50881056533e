// Optimizers as values, with the names that docs/support.md lists.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "onnx_resume/result.hpp"

namespace onnx_resume::inline v1 {

// For Run::Adapt: the host takes any value of the setting.
struct Any {
  bool operator==(const Any&) const = default;
};
using Setting = std::variant<bool, int64_t, double, std::string, std::vector<double>, Any>;

// A rule, a schedule, a step around a rule, or a constraint: {"adam", {{"beta1", 0.9}, ...}}.
struct Spec {
  std::string kind;
  std::map<std::string, Setting, std::less<>> settings = {};

  // `T` is one of the types of Setting.
  template <typename T>
  Result<T> Get(std::string_view name) const {
    const auto found = settings.find(name);
    if (const T* value = found == settings.end() ? nullptr : std::get_if<T>(&found->second)) return *value;
    return detail::Invalid(kind + " has no setting '" + std::string(name) + "' of that type.");
  }
  bool operator==(const Spec&) const = default;
};

// `base`, passed through each schedule in turn.
struct Scheduled {
  double base = 0;
  std::vector<Spec> schedules = {};
  int64_t known_before = 0;

  bool operator==(const Scheduled&) const = default;
};

struct WeightDecay {
  std::string kind = {};  // "coupled" as in SGD, "rate_scaled" as in AdamW, or "plain".
  Scheduled amount = {};

  bool operator==(const WeightDecay&) const = default;
};

// As OnnxResumeClock.
struct Clock {
  int64_t period = 1;
  int64_t stride = 1;
  int64_t offset = 0;
  bool counts_batches = false;

  bool operator==(const Clock&) const = default;
};

struct Group {
  std::vector<std::string> weights;
  Spec rule;
  Scheduled learning_rate;
  WeightDecay weight_decay = {};
  std::map<std::string, Scheduled> scheduled_settings = {};
  Clock clock = {};
  bool maximize = false;
  std::string name = {};

  bool operator==(const Group&) const = default;
};

struct Optimizer {
  std::vector<Group> groups;
  std::vector<Spec> transforms = {};  // The steps around the rules, such as "accumulate" and "clip_global_norm".
  std::string name = {};

  bool operator==(const Optimizer&) const = default;
};

// A rule of your own, as OnnxResumeRule.
struct Rule {
  std::string name;
  std::string update;
  std::vector<std::string> slots = {};
  std::vector<std::string> state = {};
  std::string measure = {};
  std::string advance = {};
};

namespace detail {

// Makes the C structs. They last as long as it and the values do.
class Lender {
 public:
  template <typename Range>
  auto Each(const Range& range) {
    auto items = std::make_shared<std::vector<decltype(Lend(*range.begin()))>>();
    for (const auto& item : range) items->push_back(Lend(item));
    kept_.push_back(items);
    return items->data();
  }

  OnnxResumeSpec Lend(const Spec& spec) { return {spec.kind.c_str(), Each(spec.settings), spec.settings.size()}; }

  OnnxResumeOptimizer Lend(const Optimizer& optimizer) {
    return {optimizer.name.c_str(),
            Each(optimizer.transforms),
            optimizer.transforms.size(),
            Each(optimizer.groups),
            optimizer.groups.size(),
            0,
            nullptr,
            0};
  }

 private:
  static const char* Lend(const std::string& text) { return text.c_str(); }

  static OnnxResumeSetting Lend(const std::pair<const std::string, Setting>& entry) {
    const auto& [name, value] = entry;
    OnnxResumeSetting setting = {};
    setting.name = name.c_str();
    setting.type = static_cast<int32_t>(ONNX_RESUME_FLAG + value.index());
    if (const auto* flag = std::get_if<bool>(&value)) setting.integer = *flag;
    if (const auto* integer = std::get_if<int64_t>(&value)) setting.integer = *integer;
    if (const auto* number = std::get_if<double>(&value)) setting.number = *number;
    if (const auto* text = std::get_if<std::string>(&value)) setting.text = text->c_str();
    if (const auto* numbers = std::get_if<std::vector<double>>(&value)) {
      setting.numbers = numbers->data();
      setting.number_count = numbers->size();
    }
    return setting;
  }

  OnnxResumeScheduled Lend(const Scheduled& number) {
    return {number.base, Each(number.schedules), number.schedules.size(), number.known_before};
  }

  OnnxResumeScheduledSetting Lend(const std::pair<const std::string, Scheduled>& entry) {
    return {entry.first.c_str(), Lend(entry.second)};
  }

  static OnnxResumeClock Lend(const Clock& clock) {
    return {clock.period, clock.stride, clock.offset, clock.counts_batches};
  }

  OnnxResumeGroup Lend(const Group& group) {
    return {group.name.c_str(),
            Lend(group.rule),
            Lend(group.learning_rate),
            group.weight_decay.kind.c_str(),
            Lend(group.weight_decay.amount),
            Each(group.weights),
            group.weights.size(),
            Each(group.scheduled_settings),
            group.scheduled_settings.size(),
            Each(std::span(&group.clock, 1)),
            group.maximize};
  }

  std::vector<std::shared_ptr<const void>> kept_;
};

inline Setting ValueOf(const OnnxResumeSetting& setting) {
  switch (setting.type) {
    case ONNX_RESUME_FLAG: return setting.integer != 0;
    case ONNX_RESUME_INTEGER: return setting.integer;
    case ONNX_RESUME_NUMBER: return setting.number;
    case ONNX_RESUME_TEXT: return setting.text;
    default: return std::vector(setting.numbers, setting.numbers + setting.number_count);
  }
}

inline Spec ValueOf(const OnnxResumeSpec& listed) {
  Spec spec{listed.kind};
  for (const auto& setting : std::span(listed.settings, listed.setting_count))
    spec.settings[setting.name] = ValueOf(setting);
  return spec;
}

inline Scheduled ValueOf(const OnnxResumeScheduled& listed) {
  Scheduled number{listed.base, {}, listed.known_before};
  for (const auto& spec : std::span(listed.schedules, listed.schedule_count)) number.schedules.push_back(ValueOf(spec));
  return number;
}

inline Group ValueOf(const OnnxResumeGroup& listed) {
  Group group{.weights = {listed.weights, listed.weights + listed.weight_count},
              .rule = ValueOf(listed.rule),
              .learning_rate = ValueOf(listed.learning_rate),
              .maximize = listed.maximize != 0,
              .name = listed.name};
  if (listed.weight_decay_kind) group.weight_decay = {listed.weight_decay_kind, ValueOf(listed.weight_decay)};
  for (const auto& [name, value] : std::span(listed.scheduled_settings, listed.scheduled_setting_count))
    group.scheduled_settings[name] = ValueOf(value);
  if (const auto* own = listed.clock) group.clock = {own->period, own->stride, own->offset, own->counts_batches != 0};
  return group;
}

inline Optimizer ValueOf(const OnnxResumeOptimizer& listed) {
  Optimizer optimizer{{}, {}, listed.name};
  for (const auto& group : std::span(listed.groups, listed.group_count)) optimizer.groups.push_back(ValueOf(group));
  for (const auto& spec : std::span(listed.transforms, listed.transform_count))
    optimizer.transforms.push_back(ValueOf(spec));
  return optimizer;
}

}  // namespace detail

inline Status Register(const Rule& rule) {
  detail::Lender lender;
  const OnnxResumeRule lent{rule.name.c_str(),    rule.update.c_str(),     lender.Each(rule.slots),
                            rule.slots.size(),    lender.Each(rule.state), rule.state.size(),
                            rule.measure.c_str(), rule.advance.c_str()};
  return Status::Of(onnx_resume_define_rule(&lent));
}

}  // namespace onnx_resume::inline v1
