#include "plugin/report/describe.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "base/text.h"
#include "converters/assemble/questions.h"
#include "onnx_ext/run/manifest.h"
#include "optimizers/schedules.h"
#include "optimizers/spec_text.h"

namespace onnx_resume::report {
namespace {

std::string Text(const Scheduled& scheduled, int64_t count) {
  return absl::StrCat(ValueAt(scheduled, count), scheduled.schedules.empty() ? "" : " now, from " + TextOf(scheduled));
}

void AddTable(const Run& run, std::vector<std::string>& lines) {
  const std::vector<std::string> groups = GroupNames(run);
  std::vector<std::array<std::string, 4>> rows = {{"weight", "type", "group", "slots"}};
  for (size_t i = 0; i < run.parameters.size(); ++i) {
    const Parameter& parameter = run.parameters[i];
    std::vector<std::string> slots;
    for (const auto& [slot, tensor] : parameter.slots) slots.push_back(slot);
    rows.push_back({Printable(parameter.name), TypeText(parameter.value), groups[i].empty() ? "-" : groups[i],
                    slots.empty() ? "-" : absl::StrJoin(slots, ", ")});
  }
  std::array<int, 3> widths{};
  for (const auto& row : rows) {
    for (size_t column = 0; column < widths.size(); ++column)
      widths[column] = std::max(widths[column], static_cast<int>(row[column].size()));
  }
  lines.emplace_back();
  for (const auto& row : rows)
    lines.push_back(
        absl::StrFormat("%-*s  %-*s  %-*s  %s", widths[0], row[0], widths[1], row[1], widths[2], row[2], row[3]));
}

}  // namespace

std::vector<std::string> GroupNames(const Run& run) {
  std::vector<std::string> names(run.parameters.size());
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Group& group : optimizer.groups) {
      for (const size_t index : group.parameters) names[index] = group.name;
    }
  }
  return names;
}

Fields RunFields(const Run& run) {
  const Source& from = run.source;
  std::vector<std::string> source = {from.format, from.version, from.written_by, from.backend, from.optimizer};
  if (from.precision != "float32") source.push_back(from.precision);
  std::erase(source, "");
  Fields fields = {{"source", absl::StrJoin(source, ", ")}, {"step", absl::StrCat(run.step)}};
  if (const auto& scale = run.loss_scale) {
    fields.emplace_back("loss scale", absl::StrCat(scale->scale, scale->growth_steps > 0
                                                                     ? absl::StrCat(", raised after ",
                                                                                    scale->growth_steps, " good steps")
                                                                     : ""));
  }
  if (run.update_edited)
    fields.emplace_back("edited", "Another program has changed the update. What follows may not be what it does.");
  for (const NamedTensor& state : SharedState(run))
    fields.emplace_back("state", state.name + " " + TypeText(state.tensor));
  for (const std::string& proved : run.proved) fields.emplace_back("proved", proved);
  for (const std::string& fact : run.evidence) fields.emplace_back("found", fact);
  for (const std::string& answer : run.answers) fields.emplace_back("you said", answer);
  for (const OpenQuestion& question : run.questions) fields.emplace_back("export asks", TextOf(question));
  for (const auto& check : run.checks) fields.emplace_back("refuses if", check.message);
  return fields;
}

std::string GroupHeading(const Run& run, const Optimizer& optimizer, const Group& group) {
  return absl::StrCat(group.name, ": ", group.parameters.size(), " of ", run.parameters.size(), " weights, count ",
                      optimizer.count);
}

Fields GroupFields(const Run& run, const Optimizer& optimizer, const Group& group) {
  const int64_t now = ScheduleCount(run, optimizer, group);
  Fields fields = {{"rule", TextOf(group.rule) + (group.maximize ? ", maximizing" : "")},
                   {"rate", Text(group.rate, now)}};
  for (const auto& [key, scheduled] : group.scheduled_settings) fields.emplace_back(key, Text(scheduled, now));
  if (const auto end = group.rate.known_before)
    fields.emplace_back("known for", absl::StrCat(std::max<int64_t>(*end - now, 0), " more steps of the schedule"));
  if (group.clock.period > 1) fields.emplace_back("scheduled", absl::StrCat("once in ", group.clock.period, " steps"));
  if (const auto& decay = group.decay)
    fields.emplace_back("decay", absl::StrCat(decay->kind, " ", Text(decay->amount, now)));
  for (const Spec& step : optimizer.steps) fields.emplace_back("with", TextOf(step));
  return fields;
}

std::vector<std::string> DescribeAsText(const Run& run, bool with_table) {
  std::vector<std::string> lines;
  const auto add = [&](std::string_view label, std::string_view value) {
    lines.push_back(absl::StrFormat("%-14s%s", label, value));
  };
  for (const auto& [label, value] : RunFields(run)) add(label, value);
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Group& group : optimizer.groups) {
      add("group", GroupHeading(run, optimizer, group));
      for (const auto& [label, value] : GroupFields(run, optimizer, group)) add("  " + label, value);
    }
  }
  for (const std::string& assumption : run.assumptions) add("assumed", assumption);
  if (with_table) AddTable(run, lines);
  return lines;
}

Json DescribeAsJson(const Run& run) {
  Json json = {{"step", run.step}};
  json.update(RunToJson(run));
  for (const OpenQuestion& question : run.questions) json["questions"].push_back(TextOf(question));
  json["source"].erase("model_config");
  json["source"].erase("layout");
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
    for (const auto& [slot, tensor] : run.parameters[i].slots) {
      if (const auto stored = run.stored_names.find(SlotName(run.parameters[i], slot));
          stored != run.stored_names.end())
        json["parameters"][i]["slots"][slot] = stored->second;
    }
  }
  return json;
}

}  // namespace onnx_resume::report
