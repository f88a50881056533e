#include "plugin/api/settings.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cmath>

#include "base/registry.h"
#include "onnx_ext/run/extensions.h"
#include "optimizers/custom_rule.h"
#include "optimizers/schedules.h"
#include "optimizers/spec_json.h"
#include "optimizers/steps.h"
#include "plugin/api/arguments.h"

namespace onnx_resume {
namespace {

Json ValueOf(const OnnxResumeSetting& setting) {
  const std::span numbers = ListAt(setting.numbers, setting.type == ONNX_RESUME_NUMBERS ? setting.number_count : 0);
  switch (setting.type) {
    case ONNX_RESUME_FLAG: return setting.integer != 0;
    case ONNX_RESUME_INTEGER: return setting.integer;
    case ONNX_RESUME_NUMBER: return setting.number;
    case ONNX_RESUME_TEXT: return TextAt(setting.text);
    case ONNX_RESUME_NUMBERS: return std::vector(numbers.begin(), numbers.end());
    default: Refuse(Invalid("the setting '", setting.name, "' has no value: its type is ", setting.type, "."));
  }
}

// A registered rule has its functions, and no hyperparameter yet.
Spec EmptySpec(const std::string& kind) {
  Spec spec = FindRegisteredRule(kind) ? *FindRegisteredRule(kind) : Spec{kind};
  std::erase_if(spec.settings, [](const auto& entry) { return std::holds_alternative<double>(entry.second); });
  return spec;
}

void TakeSetting(const std::string& kind, const OnnxResumeSetting& setting, Spec& spec) {
  const std::string key = TextAt(setting.name);
  if (const Spec* rule = FindRegisteredRule(kind); rule && spec.kind == kCustomRule && !rule->settings.contains(key))
    Refuse(Invalid("the function of ", kind, " has no hyperparameter '", key, "'."));
  if (!spec.settings.emplace(key, TypedSettingFromJson(spec.kind, key, ValueOf(setting))).second)
    Refuse(Invalid("'", key, "' of ", kind, " is given twice."));
}

template <typename Entry>
Spec SpecOf(const std::vector<Entry>& table, std::string_view what, const OnnxResumeSpec& given) {
  const std::string kind = TextOrEmpty(given.kind);
  const Spec* registered = std::is_same_v<Entry, RuleEntry> ? FindRegisteredRule(kind) : nullptr;
  if (!registered && !FindEntry(table, kind))
    Refuse(Invalid("the ", what, " '", kind, "' is not one of ", EntryNames(table), "."));
  Spec spec = registered ? EmptySpec(kind) : Spec{kind};
  for (const OnnxResumeSetting& setting : ListAt(given.settings, given.setting_count)) TakeSetting(kind, setting, spec);
  for (const auto& [key, setting] : (registered ? *registered : spec).settings) {
    if (!spec.settings.contains(key)) Refuse(Invalid("'", key, "' of ", kind, " is missing."));
  }
  ValidateSettings(spec);
  // A formula is chosen by whether a setting is there, and a description lists those that are at their defaults too.
  std::erase_if(spec.settings, [&](const auto& entry) {
    const DeclaredSetting* declared = FindDeclared(spec.kind, entry.first);
    return declared && declared->absence == DeclaredSetting::Absence::kDefault && declared->value == entry.second &&
           std::holds_alternative<double>(entry.second);
  });
  return spec;
}

Scheduled ScheduledOf(std::string_view what, const OnnxResumeScheduled& given) {
  if (!std::isfinite(given.base)) Refuse(Invalid(what, " is ", given.base, ", and must be finite."));
  Scheduled scheduled{given.base};
  for (const OnnxResumeSpec& listed : ListAt(given.schedules, given.schedule_count)) {
    const Spec& schedule = scheduled.schedules.emplace_back(SpecOf(Schedules(), "schedule", listed));
    if (schedule.Has("boundaries") && (schedule.Numbers("boundaries").size() != schedule.Numbers("values").size() ||
                                       !std::ranges::is_sorted(schedule.Numbers("boundaries"))))
      Refuse(Invalid(schedule.kind, " needs rising boundaries, and as many values."));
    if (!std::isfinite(ValueAt(scheduled, schedule.Integer("start"))))
      Refuse(Invalid(what, " is not finite where its ", schedule.kind, " starts. Check that no length is 0."));
  }
  if (given.known_before > 0) scheduled.known_before = given.known_before;
  return scheduled;
}

Group GroupOf(const OnnxResumeGroup& given) {
  Group group{.name = TextOrEmpty(given.name),
              .rule = SpecOf(Rules(), "rule", given.rule),
              .rate = ScheduledOf("the learning rate", given.learning_rate),
              .maximize = given.maximize != 0};
  const std::string kind = TextOrEmpty(given.weight_decay_kind);
  const Scheduled amount = ScheduledOf("the weight decay", given.weight_decay);
  if ((!kind.empty() || amount != Scheduled()) && !FindEntry(WeightDecays(), kind))
    Refuse(Invalid("the kind of weight decay is '", kind, "', and must be one of ", EntryNames(WeightDecays()), "."));
  if (amount != Scheduled()) group.decay = {kind, amount};
  for (const auto& [name, value] : ListAt(given.scheduled_settings, given.scheduled_setting_count)) {
    group.scheduled_settings[TextAt(name)] = ScheduledOf(TextAt(name), value);
    if (FindDeclared(group.rule.kind, name)) group.rule.settings.emplace(name, value.base);
  }
  if (const OnnxResumeClock* clock = given.clock)
    group.clock = {clock->counts_batches != 0, clock->offset, clock->period, clock->stride};
  return group;
}

}  // namespace

Optimizer OptimizerFrom(const OnnxResumeOptimizer& given) {
  Optimizer optimizer{TextOrEmpty(given.name)};
  for (const OnnxResumeSpec& step : ListAt(given.transforms, given.transform_count)) {
    const Spec& spec = optimizer.steps.emplace_back(SpecOf(Steps(), "transform", step));
    // A graph names their settings by their kinds.
    if (std::ranges::count(optimizer.steps, spec.kind, &Spec::kind) > 1)
      Refuse(Invalid("the optimizer has ", spec.kind, " twice. Give it once."));
    if (spec.kind.starts_with("clip") && !(spec.Number("limit") > 0))
      Refuse(Invalid("'limit' of ", spec.kind, " must be above 0. Leave it out for no clipping."));
  }
  for (const OnnxResumeGroup& group : ListAt(given.groups, given.group_count))
    optimizer.groups.push_back(At(absl::StrCat("group ", optimizer.groups.size()), [&] { return GroupOf(group); }));
  return optimizer;
}

Spec ConstraintFrom(const OnnxResumeSpec& given) { return SpecOf(Constraints(), "constraint", given); }

Capability CapabilityFrom(const OnnxResumeSpec& given) {
  const std::string kind = TextAt(given.kind);
  if (!FindRegisteredRule(kind) && !FindEntry(Rules(), kind) && !FindEntry(Schedules(), kind) &&
      !FindEntry(Steps(), kind) && !FindEntry(WeightDecays(), kind) && !FindEntry(Constraints(), kind) &&
      std::ranges::count(kOtherCapabilities, kind) == 0) {
    Refuse(Invalid("'", kind, "' is no kind in docs/support.md, no registered optimizer, and none of ",
                   absl::StrJoin(kOtherCapabilities, ", "), "."));
  }
  Capability capability{EmptySpec(kind)};
  for (const OnnxResumeSetting& setting : ListAt(given.settings, given.setting_count)) {
    if (capability.fixed.kind != kCustomRule && !FindDeclared(kind, TextAt(setting.name)))
      Refuse(Invalid(kind, " has no setting '", setting.name, "'."));
    if (setting.type == ONNX_RESUME_ANY) {
      capability.free.insert(TextAt(setting.name));
    } else {
      TakeSetting(kind, setting, capability.fixed);
    }
  }
  for (const auto& [key, setting] : capability.fixed.settings) ValidateSetting(capability.fixed.kind, key, setting);
  return capability;
}

}  // namespace onnx_resume
