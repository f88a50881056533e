#include "optimizers/spec.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <stdexcept>

#include "base/refusal.h"
#include "base/registry.h"
#include "optimizers/rules.h"
#include "optimizers/schedules.h"
#include "optimizers/spec_text.h"
#include "optimizers/steps.h"

namespace onnx_resume {
namespace {

using Absence = DeclaredSetting::Absence;

const std::map<std::string_view, DeclaredSettings>& DeclarationsByKind() {
  static const auto by_kind = [] {
    std::map<std::string_view, DeclaredSettings> all;
    for (const RuleEntry& rule : Rules()) all[rule.name] = rule.settings;
    for (const StepEntry& step : Steps()) all[step.name] = step.settings;
    for (const ConstraintEntry& constraint : Constraints()) all[constraint.name] = constraint.settings;
    for (const ScheduleEntry& schedule : Schedules()) all[schedule.name] = schedule.settings + ScheduleRange();
    return all;
  }();
  return by_kind;
}

template <typename T>
const T& TypedSetting(const Spec& spec, std::string_view key) {
  const T* value = FindDeclared(spec.kind, key) ? std::get_if<T>(spec.Find(key)) : nullptr;
  if (!value) throw std::logic_error(absl::StrCat(spec.kind, " has no setting '", key, "' of the type that was read"));
  return *value;
}

void ValidateValue(const std::string& what, const DeclaredSetting& declared, const Setting& value) {
  if (value.index() != declared.value.index())
    Refuse(Invalid(what, " is ", TextOf(value), ", but its type is ", TypeName(declared.value), "."));
  if (const auto* text = std::get_if<std::string>(&value);
      text && !declared.choices.empty() && std::ranges::count(declared.choices, *text) == 0)
    Refuse(Invalid(what, " is '", *text, "', and must be one of ", absl::StrJoin(declared.choices, ", "), "."));
  const auto* list = std::get_if<std::vector<double>>(&value);
  if (!list && !std::holds_alternative<int64_t>(value)) return;
  if (const int64_t count = list ? std::ssize(*list) : std::get<int64_t>(value);
      count < declared.least || count > declared.most) {
    Refuse(Invalid(list ? "the length of " : "", what, " is ", count, ", and must be from ", declared.least, " to ",
                   declared.most));
  }
}

}  // namespace

DeclaredSetting OneOf(std::string_view name, std::vector<std::string_view> choices) {
  return {name, std::string(choices[0]), Absence::kDefault, choices};
}

DeclaredSetting InRange(DeclaredSetting setting, int64_t least, int64_t most) {
  setting.least = least;
  setting.most = most;
  return setting;
}

DeclaredSettings operator+(DeclaredSettings first, const DeclaredSettings& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

const DeclaredSettings& SettingsOf(std::string_view kind) {
  static const DeclaredSettings none;
  const auto found = DeclarationsByKind().find(kind);
  return found == DeclarationsByKind().end() ? none : found->second;
}

const DeclaredSetting* FindDeclared(std::string_view kind, std::string_view key) {
  return FindEntry(SettingsOf(kind), key);
}

bool Spec::Flag(std::string_view key) const { return TypedSetting<bool>(*this, key); }
int64_t Spec::Integer(std::string_view key) const { return TypedSetting<int64_t>(*this, key); }
double Spec::Number(std::string_view key) const { return TypedSetting<double>(*this, key); }
const std::string& Spec::Text(std::string_view key) const { return TypedSetting<std::string>(*this, key); }
const std::vector<double>& Spec::Numbers(std::string_view key) const {
  return TypedSetting<std::vector<double>>(*this, key);
}

const Setting* Spec::Find(std::string_view key) const {
  if (const auto held = settings.find(key); held != settings.end()) return &held->second;
  if (const DeclaredSetting* declared = FindDeclared(kind, key))
    return declared->absence == Absence::kDefault ? &declared->value : nullptr;
  if (std::ranges::none_of(DeclarationsByKind(), [&](const auto& other) { return FindEntry(other.second, key); }))
    throw std::logic_error(absl::StrCat("no kind has the setting '", key, "'"));
  return nullptr;
}

bool Spec::Has(std::string_view key) const { return Find(key) && settings.contains(key); }

bool Spec::Is(std::string_view key, const Setting& value) const {
  const DeclaredSetting* declared = FindDeclared(kind, key);
  if (declared && declared->value.index() != value.index())
    throw std::logic_error(absl::StrCat("'", key, "' of ", kind, " was compared with another type"));
  return Find(key) && *Find(key) == value;
}

double Spec::NumberOr(std::string_view key, double otherwise) const {
  return Find(key) && FindDeclared(kind, key) ? Number(key) : otherwise;
}

Spec WithDefaults(Spec spec) {
  for (const DeclaredSetting& declared : SettingsOf(spec.kind)) {
    if (declared.absence == Absence::kDefault) spec.settings.emplace(declared.name, declared.value);
  }
  return spec;
}

void ValidateSetting(const std::string& kind, const std::string& key, const Setting& value) {
  const DeclaredSetting* declared = FindDeclared(kind, key);
  // A custom rule's function names its own hyperparameters.
  if (!declared && kind != "custom") {
    Refuse(Invalid(kind, " has no setting '", key, "'. It has ",
                   SettingsOf(kind).empty() ? "none" : EntryNames(SettingsOf(kind)), "."));
  }
  ValidateValue(absl::StrCat("'", key, "' of ", kind), declared ? *declared : Required(key), value);
}

void ValidateSettings(const Spec& spec) {
  for (const auto& [key, value] : spec.settings) ValidateSetting(spec.kind, key, value);
  for (const DeclaredSetting& declared : SettingsOf(spec.kind)) {
    if (declared.absence == Absence::kRequired && !spec.Has(declared.name))
      Refuse(Invalid("'", declared.name, "' of ", spec.kind, " is missing."));
  }
}

}  // namespace onnx_resume
