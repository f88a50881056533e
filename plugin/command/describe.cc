#include "plugin/command/describe.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "onnx_ext/run/manifest.h"
#include "optimizers/schedules.h"
#include "plugin/command/terminal.h"

namespace onnx_resume::command {
namespace {

struct SettingText {
  std::string operator()(bool value) const { return value ? "true" : "false"; }
  std::string operator()(const std::vector<double>& values) const {
    return absl::StrCat("[", absl::StrJoin(values, ", "), "]");
  }
  std::string operator()(const auto& value) const { return absl::StrCat(value); }
};

std::string Text(const Spec& spec) {
  std::vector<std::string> settings;
  for (const auto& [key, setting] : spec.settings) settings.push_back(key + "=" + std::visit(SettingText{}, setting));
  return settings.empty() ? spec.kind : absl::StrCat(spec.kind, "(", absl::StrJoin(settings, ", "), ")");
}

std::string Text(const Scheduled& scheduled, int64_t count) {
  std::string text = absl::StrCat(ValueAt(scheduled, count));
  if (!scheduled.schedules.empty()) absl::StrAppend(&text, " now, from ", scheduled.base);
  for (const Spec& schedule : scheduled.schedules) absl::StrAppend(&text, " by ", Text(schedule));
  return text;
}

void Field(std::string_view label, std::string_view value) { Say(absl::StrFormat("%-14s%s", label, value)); }

// The group of each parameter, or an empty name.
std::vector<std::string> GroupNames(const Run& run) {
  std::vector<std::string> names(run.parameters.size());
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Group& group : optimizer.groups) {
      for (const size_t index : group.parameters) names[index] = group.name;
    }
  }
  return names;
}

void PrintTable(const Run& run) {
  const std::vector<std::string> groups = GroupNames(run);
  std::vector<std::array<std::string, 4>> rows = {{"weight", "type", "group", "slots"}};
  for (size_t i = 0; i < run.parameters.size(); ++i) {
    const Parameter& parameter = run.parameters[i];
    std::vector<std::string> slots;
    for (const auto& [slot, tensor] : parameter.slots) slots.push_back(slot);
    rows.push_back({Printable(parameter.name),
                    absl::StrCat(NameOf(parameter.value.dtype()), ShapeText(parameter.value.shape())),
                    groups[i].empty() ? "-" : groups[i], slots.empty() ? "-" : absl::StrJoin(slots, ", ")});
  }
  std::array<int, 3> widths{};
  for (const auto& row : rows) {
    for (size_t column = 0; column < widths.size(); ++column)
      widths[column] = std::max(widths[column], static_cast<int>(row[column].size()));
  }
  Say("");
  for (const auto& row : rows)
    Say(absl::StrFormat("%-*s  %-*s  %-*s  %s", widths[0], row[0], widths[1], row[1], widths[2], row[2], row[3]));
}

}  // namespace

void PrintRun(const Run& run, bool with_table) {
  std::vector<std::string> source;
  for (const char* key : {"format", "version", "written_by", "backend", "optimizer"}) {
    if (run.source.contains(key) && !run.source.at(key).empty()) source.push_back(run.source.at(key));
  }
  Field("source", absl::StrJoin(source, ", "));
  Field("step", absl::StrCat(run.step));
  if (const auto& scale = run.loss_scale) {
    Field("loss scale",
          absl::StrCat(scale->scale, scale->growth_steps > 0
                                         ? absl::StrCat(", raised after ", scale->growth_steps, " good steps")
                                         : ""));
  }
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Group& group : optimizer.groups) {
      Field("group", absl::StrCat(group.name, ": ", group.parameters.size(), " of ", run.parameters.size(),
                                  " weights, count ", optimizer.count));
      Field("  rule", Text(group.rule) + (group.maximize ? ", maximizing" : ""));
      const int64_t now = ScheduleCount(run, optimizer, group);
      Field("  rate", Text(group.rate, now));
      for (const auto& [key, scheduled] : group.scheduled_settings) Field("  " + key, Text(scheduled, now));
      if (group.clock.period > 1) Field("  scheduled", absl::StrCat("once in ", group.clock.period, " steps"));
      if (const auto& decay = group.decay) Field("  decay", absl::StrCat(decay->kind, " ", Text(decay->amount, now)));
      for (const Spec& step : optimizer.steps) Field("  with", Text(step));
    }
  }
  for (const std::string& assumption : run.assumptions) Field("assumed", assumption);
  if (with_table) PrintTable(run);
}

Json DescribeAsJson(const Run& run) {
  Json json = {{"step", run.step}};
  json.update(RunToJson(run));
  json["source"].erase("model_config");
  json["source"].erase("torch_layout");
  for (size_t i = 0; i < run.optimizers.size(); ++i) {
    const Optimizer& optimizer = run.optimizers[i];
    json["optimizers"][i]["count"] = optimizer.count;
    for (size_t k = 0; k < optimizer.groups.size(); ++k) {
      json["optimizers"][i]["groups"][k]["learning_rate"]["current"] =
          ValueAt(optimizer.groups[k].rate, ScheduleCount(run, optimizer, optimizer.groups[k]));
    }
  }
  if (run.loss_scale)
    json["loss_scale"].update({{"scale", run.loss_scale->scale}, {"good_steps", run.loss_scale->good_steps}});
  for (size_t i = 0; i < run.parameters.size(); ++i) {
    json["parameters"][i].update(
        {{"dtype", NameOf(run.parameters[i].value.dtype())}, {"shape", run.parameters[i].value.shape()}});
  }
  return json;
}

}  // namespace onnx_resume::command
