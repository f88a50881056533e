#include "plugin/report/describe.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "base/text.h"
#include "converters/assemble/questions.h"
#include "converters/name_schedule.h"
#include "onnx_ext/run/manifest.h"
#include "optimizers/schedules.h"
#include "optimizers/spec_text.h"

namespace onnx_resume::report {
namespace {

Fields GroupFields(const Run& run, const Optimizer& optimizer, const Group& group, const ScheduleNames& names) {
  const int64_t now = ScheduleCount(run, optimizer, group);
  const auto present = [&](const Scheduled& number) {
    return absl::StrCat(ValueAt(number, now), number.schedules.empty() ? "" : " now");
  };
  Fields fields = {{"optimizer", TextOf(group.rule) + (group.maximize ? ", maximizing" : "")},
                   {"learning rate", present(group.rate)}};
  if (std::string call = names.Of(group, group.rate).call; !call.empty()) fields.emplace_back("schedule", call);
  if (group.clock.period > 1) fields.emplace_back("stepped", absl::StrCat("once in ", group.clock.period, " steps"));
  if (const auto end = group.rate.known_before)
    fields.emplace_back("known for", absl::StrCat(std::max<int64_t>(*end - now, 0), " more steps of the schedule"));
  for (const auto& [key, number] : group.scheduled_settings) fields.emplace_back(key, present(number) + ", scheduled");
  if (const auto& decay = group.decay) {
    const std::string call = names.Of(group, decay->amount).call;
    fields.emplace_back("weight decay", absl::StrCat(present(decay->amount), " (", decay->kind, ")",
                                                     call.empty() ? "" : ", by ", call));
  }
  for (const Spec& step : optimizer.steps) fields.emplace_back("with", TextOf(step));
  return fields;
}

void AddTable(const Run& run, const std::string& absent, std::vector<std::string>& lines) {
  const std::vector<std::string> groups = GroupNames(run);
  std::vector<std::array<std::string, 4>> rows = {{"weight", "type", "group", "optimizer state"}};
  for (size_t i = 0; i < run.parameters.size(); ++i) {
    const Parameter& parameter = run.parameters[i];
    std::vector<std::string> slots;
    for (const auto& [slot, tensor] : parameter.slots) slots.push_back(slot);
    rows.push_back({Printable(parameter.name), TypeText(parameter.value), groups[i].empty() ? absent : groups[i],
                    slots.empty() ? absent : absl::StrJoin(slots, ", ")});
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

Fields RunFields(const Run& run, const Obstacles& obstacles) {
  const Source& from = run.source;
  std::vector<std::string> source = {from.format, from.version, from.written_by, from.backend, from.optimizer};
  if (from.precision != "float32") source.push_back(from.precision);
  std::erase(source, "");
  Fields fields = {{"source", absl::StrJoin(source, ", ")}, {"step", obstacles.OrUnknown(absl::StrCat(run.step))}};
  if (!obstacles.to_optimizer.empty()) fields.emplace_back("optimizer", "unknown: " + obstacles.to_optimizer);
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

std::vector<std::pair<std::string, Fields>> GroupSections(const Run& run) {
  const ScheduleNames names(run);
  std::vector<std::pair<std::string, Fields>> sections;
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Group& group : optimizer.groups) {
      sections.emplace_back(absl::StrCat(group.name, ": ", group.parameters.size(), " of ", run.parameters.size(),
                                         " weights, ", optimizer.count, " updates so far"),
                            GroupFields(run, optimizer, group, names));
    }
  }
  return sections;
}

std::vector<std::string> DescribeAsText(const Run& run, bool with_table, const Obstacles& obstacles) {
  std::vector<std::string> lines;
  const auto add = [&](std::string_view label, std::string_view value) {
    lines.push_back(absl::StrFormat("%-13s %s", label, value));
  };
  for (const auto& [label, value] : RunFields(run, obstacles)) add(label, value);
  for (const auto& [heading, fields] : GroupSections(run)) {
    add("group", heading);
    for (const auto& [label, value] : fields) add(absl::StrFormat("  %-14s", label), value);
  }
  for (const std::string& assumption : run.assumptions) add("assumed", assumption);
  if (with_table) AddTable(run, obstacles.OrUnknown("-"), lines);
  return lines;
}

Json DescribeAsJson(const Run& run, const Obstacles& obstacles) {
  Json json = {{"step", run.step}};
  json.update(RunToJson(run));
  if (!obstacles.to_resume.empty()) json["obstacle"] = obstacles.to_resume;
  if (!obstacles.to_optimizer.empty()) json.update({{"step", nullptr}, {"optimizer_obstacle", obstacles.to_optimizer}});
  for (const OpenQuestion& question : run.questions) json["questions"].push_back(TextOf(question));
  for (const char* key : {"model_config", "layout", "schedules"}) json["source"].erase(key);
  const ScheduleNames names(run);
  for (size_t i = 0; i < run.optimizers.size(); ++i) {
    const Optimizer& optimizer = run.optimizers[i];
    json["optimizers"][i]["count"] = optimizer.count;
    for (size_t k = 0; k < optimizer.groups.size(); ++k) {
      const Group& group = optimizer.groups[k];
      Json& rate = json["optimizers"][i]["groups"][k]["learning_rate"];
      rate["current"] = ValueAt(group.rate, ScheduleCount(run, optimizer, group));
      if (std::string call = names.Of(group, group.rate).call; !call.empty()) rate["source_schedule"] = call;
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
