#include "plugin/api/description.h"

#include <absl/functional/overload.h>

#include "base/limits.h"
#include "base/refusal.h"
#include "onnx_ext/run/foreign_run.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/run_file.h"
#include "optimizers/future_steps.h"
#include "optimizers/schedules.h"
#include "optimizers/update.h"
#include "plugin/api/tensors.h"

namespace onnx_resume {
namespace {

bool OptimizersSayAll(const Model& model, const Run& run) {
  if (!model.metadata.contains(kManifestKey)) return DescribeForeign(model).rules_say_all;
  return Attempt([&] { RequireRulesSayAll(model, run); }).ok();
}

OnnxResumeSetting ListedSetting(const std::string& key, const Setting& value) {
  OnnxResumeSetting listed{.name = key.c_str(), .type = static_cast<int32_t>(ONNX_RESUME_FLAG + value.index())};
  std::visit(absl::Overload{[&](std::integral auto whole) { listed.integer = whole; },
                            [&](double number) { listed.number = number; },
                            [&](const std::string& text) { listed.text = text.c_str(); },
                            [&](const std::vector<double>& numbers) {
                              listed.numbers = numbers.data();
                              listed.number_count = numbers.size();
                            }},
             value);
  return listed;
}

Scheduled NumberNamed(const Group& group, const std::string& setting) {
  if (setting == "learning_rate") return group.rate;
  if (group.scheduled_settings.contains(setting)) return group.scheduled_settings.at(setting);
  if (setting == "weight_decay" && (group.decay || !FindDeclared(group.rule.kind, setting)))
    return group.decay ? group.decay->amount : Scheduled();
  const Spec rule = WithDefaults(group.rule);
  const auto held = rule.settings.find(setting);
  if (held != rule.settings.end() && std::holds_alternative<double>(held->second))
    return {std::get<double>(held->second)};
  Refuse(Invalid("'", setting, "' is not learning_rate, weight_decay or a hyperparameter of ", group.name, "."));
}

}  // namespace

template <typename T>
const T& Description::Keep(T value) {
  return *static_cast<const T*>(kept_.emplace_back(std::make_shared<const T>(std::move(value))).get());
}

template <typename Range, typename Convert>
auto Description::KeepEach(const Range& range, Convert convert) {
  std::vector<decltype(convert(*range.begin()))> items;
  for (const auto& item : range) items.push_back(convert(item));
  return Keep(std::move(items)).data();
}

OnnxResumeSpec Description::Listed(const Spec& spec) {
  const Spec& whole = Keep(WithDefaults(spec));
  return {whole.kind.c_str(),
          KeepEach(whole.settings, [](const auto& entry) { return ListedSetting(entry.first, entry.second); }),
          whole.settings.size()};
}

OnnxResumeScheduled Description::Listed(const Scheduled& scheduled) {
  return {scheduled.base, KeepEach(scheduled.schedules, [&](const Spec& spec) { return Listed(spec); }),
          scheduled.schedules.size(), scheduled.known_before.value_or(0)};
}

OnnxResumeTensorInfo Description::Listed(const ValueInfo& info) {
  Shape shape = info.type.shape.value_or(Shape());
  for (int64_t& extent : shape) extent = std::max<int64_t>(extent, -1);
  return {Keep(info.name).c_str(), DlpackType(info.type.dtype),
          info.type.shape ? static_cast<int32_t>(shape.size()) : -1, Keep(shape).data()};
}

const OnnxResumeTensorInfo* Description::Listed(const StateTensors& state) {
  return KeepEach(state, [&](const auto& entry) {
    return Listed(ValueInfo{entry.first, {entry.second.dtype(), entry.second.shape()}});
  });
}

OnnxResumeGroup Description::Listed(const Group& group, const Run& run) {
  const auto& [counts_batches, offset, period, stride] = group.clock;
  const auto scheduled = [&](const auto& entry) {
    return OnnxResumeScheduledSetting{Keep(entry.first).c_str(), Listed(entry.second)};
  };
  return {.name = Keep(group.name).c_str(),
          .rule = Listed(group.rule),
          .learning_rate = Listed(group.rate),
          .weight_decay_kind = group.decay ? Keep(group.decay->kind).c_str() : nullptr,
          .weight_decay = Listed(group.decay ? group.decay->amount : Scheduled()),
          .weights = KeepEach(group.parameters, [&](size_t index) { return Keep(run.parameters[index].name).c_str(); }),
          .weight_count = group.parameters.size(),
          .scheduled_settings = KeepEach(group.scheduled_settings, scheduled),
          .scheduled_setting_count = group.scheduled_settings.size(),
          .clock = group.clock == Clock() ? nullptr : &Keep(OnnxResumeClock{period, stride, offset, counts_batches}),
          .maximize = group.maximize};
}

Description::Description(const Model& model, const Run& run) {
  root_.step = run.step;
  root_.weight_count = run.parameters.size();
  root_.weights = KeepEach(run.parameters, [&](const Parameter& weight) {
    return OnnxResumeWeight{Listed(ValueInfo{weight.name, {weight.value.dtype(), weight.value.shape()}}),
                            Keep(weight.layout).c_str(),
                            Listed(weight.slots),
                            weight.slots.size(),
                            weight.constraint ? &Keep(Listed(*weight.constraint)) : nullptr,
                            weight.missed_updates,
                            weight.sparse_rows.has_value()};
  });
  root_.optimizer_count = run.optimizers.size();
  root_.optimizers = KeepEach(run.optimizers, [&](const Optimizer& optimizer) {
    return OnnxResumeOptimizer{Keep(optimizer.name).c_str(),
                               KeepEach(optimizer.steps, [&](const Spec& step) { return Listed(step); }),
                               optimizer.steps.size(),
                               KeepEach(optimizer.groups, [&](const Group& group) { return Listed(group, run); }),
                               optimizer.groups.size(),
                               optimizer.count,
                               Listed(optimizer.state),
                               optimizer.state.size()};
  });
  if (const auto& own = run.loss_scale) {
    root_.loss_scale = &Keep(OnnxResumeLossScale{own->scale, own->growth_steps, own->good_steps, own->growth_factor,
                                                 own->backoff_factor, own->minimum, own->count_skipped_steps});
  }
  const auto list = [&](const std::vector<ValueInfo>& infos) {
    return std::pair(KeepEach(infos, [&](const ValueInfo& info) { return Listed(info); }), infos.size());
  };
  std::tie(root_.inputs, root_.input_count) = list(DataInputs(model, model.graph));
  std::tie(root_.outputs, root_.output_count) = list(model.graph.outputs);
  if (root_.output_count > 0)
    std::tie(root_.targets, root_.target_count) = list(DataInputs(model, model.training.at(0).algorithm));
  root_.optimizers_say_all = OptimizersSayAll(model, run);
}

double ValueAhead(const Run& run, const std::string& name, const std::string& setting, int64_t ahead) {
  if (ahead < 0 || ahead > limits::kCount) Refuse(Invalid("steps_ahead must be from 0 to ", limits::kCount, "."));
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Group& group : optimizer.groups) {
      if (!name.empty() && group.name != name) continue;
      const Scheduled number = NumberNamed(group, setting);
      const int64_t count = ScheduleCountAhead(run, optimizer, group, ahead);
      if (count >= number.known_before.value_or(INT64_MAX)) Refuse(Invalid(kScheduleHasEnded));
      return number.schedules.empty() ? number.base : ValueAt(number, count);
    }
  }
  Refuse(Invalid("the run has no group '", name, "'. onnx_resume_run_describe lists them."));
}

}  // namespace onnx_resume
