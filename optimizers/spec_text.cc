#include "optimizers/spec_text.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <array>
#include <span>

#include "base/limits.h"
#include "optimizers/custom_rule.h"

namespace onnx_resume {
namespace {

struct SettingText {
  std::string operator()(bool value) const { return value ? "true" : "false"; }
  std::string operator()(const std::vector<double>& values) const {
    constexpr size_t kMostShown = 12;
    if (values.size() <= kMostShown) return absl::StrCat("[", absl::StrJoin(values, ", "), "]");
    return absl::StrCat("[", absl::StrJoin(std::span(values).first(3), ", "), " and ", values.size() - 3, " more]");
  }
  std::string operator()(const auto& value) const { return absl::StrCat(value); }
};

}  // namespace

std::string TextOf(const Setting& setting) { return std::visit(SettingText{}, setting); }

std::string_view TypeName(const Setting& setting) {
  return std::array{"flag", "integer", "number", "text", "list of numbers"}.at(setting.index());
}

std::string TextOf(const DeclaredSetting& declared) {
  using enum DeclaredSetting::Absence;
  const bool has_range = std::holds_alternative<int64_t>(declared.value) && declared.least >= 0;
  return absl::StrCat("`", declared.name, "` (",
                      declared.choices.empty() ? TypeName(declared.value) : absl::StrJoin(declared.choices, " or "),
                      has_range ? absl::StrCat(" from ", declared.least) : "",
                      has_range && declared.most < limits::kCount ? absl::StrCat(" to ", declared.most) : "", ", ",
                      declared.absence == kDefault    ? "default " + TextOf(declared.value)
                      : declared.absence == kRequired ? "required"
                                                      : "optional",
                      ")");
}

std::string TextOf(const Spec& spec) {
  std::vector<std::string> settings;
  for (const auto& [key, setting] : spec.settings) {
    const bool is_program = key == "terms" || (spec.kind == kTracedRule && key != "name");
    if (!is_program) settings.push_back(key + "=" + TextOf(setting));
  }
  return settings.empty() ? spec.kind : absl::StrCat(spec.kind, "(", absl::StrJoin(settings, ", "), ")");
}

std::string TextOf(const Scheduled& scheduled) {
  std::string text = absl::StrCat(scheduled.base);
  for (const Spec& schedule : scheduled.schedules) absl::StrAppend(&text, " by ", TextOf(schedule));
  return text;
}

}  // namespace onnx_resume
