#include "onnx_ext/run/manifest.h"

#include <absl/strings/strip.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "base/refusal.h"
#include "onnx_ext/run/build_model.h"
#include "onnx_ext/run/format_1.h"
#include "optimizers/spec_json.h"
#include "optimizers/update.h"
#include "optimizers/validate.h"

namespace onnx_resume {
namespace {

constexpr std::array kRecords = {std::pair("proved", &Run::proved), std::pair("evidence", &Run::evidence),
                                 std::pair("answers", &Run::answers)};

Json ToJson(const std::vector<Spec>& specs) {
  Json json = Json::array();
  for (const Spec& spec : specs) json.push_back(SpecToJson(spec));
  return json;
}

Json ToJson(const Scheduled& scheduled) {
  Json json = {{"base", scheduled.base}, {"schedules", ToJson(scheduled.schedules)}};
  if (scheduled.known_before) json["known_before"] = *scheduled.known_before;
  return json;
}

Json ToJson(const Parameter& parameter) {
  Json json = {{"name", parameter.name}, {"slots", Json::object()}};
  for (const auto& [slot, tensor] : parameter.slots) json["slots"][slot] = SlotName(parameter, slot);
  if (parameter.constraint) json["constraint"] = SpecToJson(*parameter.constraint);
  if (parameter.missed_updates != 0) json["missed_updates"] = parameter.missed_updates;
  if (!parameter.layout.empty()) json["layout"] = parameter.layout;
  if (const auto& rows = parameter.sparse_rows) {
    json["sparse_rows"] = {{"square_before_sum", rows->square_before_sum},
                           {"freeze_weights", rows->freeze_weights},
                           {"freeze_slots", rows->freeze_slots},
                           {"freeze_decay", rows->freeze_decay}};
  }
  return json;
}

// Of a group or an optimizer.
void AddStateNames(const auto& owner, Json& json) {
  for (const auto& [key, tensor] : owner.state) json["state"][key] = StateName(owner.name, key);
}

Json ToJson(const Group& group, const Run& run) {
  Json json = {{"name", group.name}, {"rule", SpecToJson(group.rule)}, {"learning_rate", ToJson(group.rate)}};
  if (group.decay) json["weight_decay"] = {{"kind", group.decay->kind}, {"amount", ToJson(group.decay->amount)}};
  for (const auto& [key, scheduled] : group.scheduled_settings) json["scheduled_settings"][key] = ToJson(scheduled);
  if (const Clock& clock = group.clock; clock != Clock{}) {
    json["clock"] = {{"counts_batches", clock.counts_batches},
                     {"offset", clock.offset},
                     {"period", clock.period},
                     {"stride", clock.stride}};
  }
  if (group.maximize) json["maximize"] = true;
  AddStateNames(group, json);
  json["parameters"] = Json::array();
  for (const size_t index : group.parameters) json["parameters"].push_back(run.parameters[index].name);
  return json;
}

// JSON has no infinity, so such a hyperparameter is written as null and then taken from the graph.
double NumberFrom(const Json& json) { return json.is_null() ? NAN : json.get<double>(); }

std::vector<Spec> SpecsFrom(const Json& json) {
  std::vector<Spec> specs;
  for (const Json& spec : json) specs.push_back(SpecFromJson(spec));
  return specs;
}

Scheduled ScheduledFrom(const Json& json) {
  return {NumberFrom(json.at("base")), SpecsFrom(json.at("schedules")),
          json.contains("known_before") ? std::optional(json["known_before"].get<int64_t>()) : std::nullopt};
}

Run RunFrom(const Json& manifest, const std::map<std::string, const Tensor*>& initializers) {
  const auto tensor = [&](std::string_view name) {
    const auto found = initializers.find(std::string(name));
    if (found == initializers.end()) Refuse(Corrupt("it names the initializer '", name, "', which the graph lacks"));
    return *found->second;
  };
  const auto counter = [&](std::string_view name) { return tensor(name).ToInts().at(0); };

  const auto state = [&](const Json& names) {
    StateTensors found;
    for (const auto& [key, name] : names.items()) found[key] = tensor(name.get<std::string>());
    return found;
  };

  Run run{.step = counter(kStepName),
          .source = SourceFromJson(manifest.at("source")),
          .update_edited = manifest.value("update_edited", false)};
  manifest.at("assumptions").get_to(run.assumptions);
  for (const auto& [key, sentences] : kRecords) run.*sentences = manifest.value(key, Strings());
  for (const Json& check : Member(manifest, "checks")) run.checks.push_back({check.at("name"), check.at("message")});
  std::map<std::string, size_t> index_of;
  for (const Json& json : manifest.at("parameters")) {
    const auto name = json.at("name").get<std::string>();
    index_of[name] = run.parameters.size();
    Parameter& parameter = run.parameters.emplace_back(name, tensor(name), state(json.at("slots")));
    parameter.missed_updates = json.value("missed_updates", int64_t{0});
    parameter.layout = TextMember(json, "layout");
    if (json.contains("constraint")) parameter.constraint = SpecFromJson(json["constraint"]);
    if (const Json& rows = Member(json, "sparse_rows"); !rows.is_null()) {
      parameter.sparse_rows = {rows.at("square_before_sum"), rows.at("freeze_weights"), rows.at("freeze_slots"),
                               rows.at("freeze_decay")};
    }
  }
  for (const Json& json : manifest.at("optimizers")) {
    Optimizer& optimizer =
        run.optimizers.emplace_back(json.at("name").get<std::string>(), 0, SpecsFrom(json.at("steps")));
    optimizer.count = counter(CountName(optimizer));
    optimizer.state = state(Member(json, "state"));
    for (const Json& entry : json.at("groups")) {
      Group& group = optimizer.groups.emplace_back(entry.at("name").get<std::string>(), SpecFromJson(entry.at("rule")),
                                                   ScheduledFrom(entry.at("learning_rate")));
      if (const Json& decay = Member(entry, "weight_decay"); !decay.is_null()) {
        group.decay = {decay.at("kind").get<std::string>(), ScheduledFrom(decay.at("amount"))};
      }
      for (const auto& [key, scheduled] : Member(entry, "scheduled_settings").items())
        group.scheduled_settings[key] = ScheduledFrom(scheduled);
      if (const Json& clock = Member(entry, "clock"); !clock.is_null()) {
        group.clock = {clock.at("counts_batches"), clock.at("offset"), clock.at("period"), clock.at("stride")};
      }
      group.maximize = entry.value("maximize", false);
      group.state = state(Member(entry, "state"));
      for (const Json& name : entry.at("parameters")) {
        const auto found = index_of.find(name.get<std::string>());
        if (found == index_of.end())
          Refuse(Corrupt("the group '", group.name, "' names ", DumpJson(name), ", which is not a weight of the run."));
        group.parameters.push_back(found->second);
      }
    }
  }
  if (const Json& json = Member(manifest, "loss_scale"); !json.is_null()) {
    const int64_t growth_steps = json.at("growth_steps");
    run.loss_scale = {tensor(kLossScaleName).Item(),
                      growth_steps,
                      growth_steps > 0 ? counter(kGoodStepsName) : 0,
                      json.at("minimum"),
                      json.at("count_skipped_steps"),
                      json.value("growth_factor", 2.0),
                      json.value("backoff_factor", 0.5)};
  }
  ValidateRun(run);
  return run;
}

Json InPresentFormat(Json manifest) {
  const Json version = Member(manifest, "format_version");
  if (version == 1) return MigrateFromFormat1(std::move(manifest));
  if (version == kFormatVersion) return manifest;
  Refuse(Unsupported("the run has format version ", DumpJson(version), ", and this onnx-resume reads versions up to ",
                     kFormatVersion, ". Upgrade onnx-resume."));
}

void CollectDoubles(const Json& json, std::map<float, double>& doubles) {
  if (json.is_number_float() && json.get<float>() != 0) doubles.emplace(json.get<float>(), json.get<double>());
  if (!json.is_structured()) return;
  for (const Json& child : json) {
    // An entry of a table may round to the same float as a setting does.
    if (json.is_object() || child.is_structured()) CollectDoubles(child, doubles);
  }
}

}  // namespace

Json RunToJson(const Run& run) {
  Json json = {{"source", SourceToJson(run.source)}, {"assumptions", run.assumptions}, {"optimizers", Json::array()}};
  for (const Optimizer& optimizer : run.optimizers) {
    Json entry = {{"name", optimizer.name}, {"steps", ToJson(optimizer.steps)}, {"groups", Json::array()}};
    for (const Group& group : optimizer.groups) entry["groups"].push_back(ToJson(group, run));
    AddStateNames(optimizer, entry);
    json["optimizers"].push_back(std::move(entry));
  }
  if (const auto& scale = run.loss_scale) {
    json["loss_scale"] = {{"growth_steps", scale->growth_steps},
                          {"minimum", scale->minimum},
                          {"count_skipped_steps", scale->count_skipped_steps},
                          {"growth_factor", scale->growth_factor},
                          {"backoff_factor", scale->backoff_factor}};
  }
  json["parameters"] = Json::array();
  for (const Parameter& parameter : run.parameters) json["parameters"].push_back(ToJson(parameter));
  if (run.update_edited) json["update_edited"] = true;
  for (const Check& check : run.checks) json["checks"].push_back({{"name", check.name}, {"message", check.message}});
  for (const auto& [key, sentences] : kRecords) {
    if (!(run.*sentences).empty()) json[key] = run.*sentences;
  }
  return json;
}

std::string SettingsText(const Run& run) {
  Run bare = {.optimizers = run.optimizers};
  for (Optimizer& optimizer : bare.optimizers) {
    for (Group& group : optimizer.groups) {
      group.parameters.clear();
      group.rule = WithDefaults(group.rule);
      if (group.rate.schedules.empty()) group.rate.base = 0;
    }
  }
  return DumpJson(RunToJson(bare));
}

void WriteManifest(const Run& run, Model& model) {
  Json manifest = {{"format_version", kFormatVersion}};
  manifest.update(RunToJson(run));
  model.metadata[kManifestKey] = DumpJson(manifest);
}

Json ReadManifest(const Model& model) {
  const auto found = model.metadata.find(kManifestKey);
  if (found == model.metadata.end()) return Json();
  return At("the manifest", [&] { return InPresentFormat(ParseJson(found->second)); });
}

Run RunFromManifest(const Json& manifest, const Model& model) {
  return At("the manifest", [&] { return RunFrom(manifest, InitializersOf(model)); });
}

Json OutlineOf(const Run& run) {
  Json outline = RunToJson(run);
  outline.update({{"source", Json::object()}, {"assumptions", Json::array()}, {"format_version", kFormatVersion}});
  for (const char* key : {"checks", "proved", "evidence", "answers"}) outline.erase(key);
  std::vector<NamedTensor> tensors = OptimizerState(run);
  for (const Parameter& parameter : run.parameters) tensors.push_back({parameter.name, parameter.value});
  for (const auto& [name, tensor] : tensors)
    outline["tensors"].push_back({{"name", name}, {"dtype", NameOf(tensor.dtype())}, {"shape", tensor.shape()}});
  return outline;
}

Run RunFromOutline(const Json& outline, const std::map<std::string, Tensor>& state) {
  std::deque<Tensor> zeros;
  std::map<std::string, const Tensor*> tensors;
  for (const Json& entry : outline.at("tensors")) {
    const std::string name = entry.at("name");
    const Shape shape = entry.at("shape");
    const DType dtype = DTypeFromName(TextMember(entry, "dtype"));
    const Bytes one(std::string(SizeOf(dtype), '\0'));
    tensors[name] = state.contains(name) ? &state.at(name)
                                         : &zeros.emplace_back(Tensor::View(dtype, shape, one, Ints(shape.size())));
  }
  return RunFrom(InPresentFormat(outline), tensors);
}

std::vector<Check> ChecksOf(const Model& model, const Json& manifest) {
  std::map<std::string, std::string> messages = {{kScheduleCheck, kScheduleHasEnded}};
  for (const Json& check : Member(manifest, "checks"))
    messages[TextMember(check, "name")] = TextMember(check, "message");
  std::vector<Check> checks;
  for (const ValueInfo& output : model.training.at(0).algorithm.outputs) {
    if (!output.name.starts_with(kCheckPrefix)) continue;
    const std::string name(absl::StripPrefix(output.name, kCheckPrefix));
    checks.push_back(
        {name, messages.contains(name) ? messages[name] : "the graph's output '" + output.name + "' is false."});
  }
  return checks;
}

std::function<double(float)> Widener(const Json& manifest) {
  std::map<float, double> doubles;
  CollectDoubles(Member(manifest, "optimizers"), doubles);
  return
      [doubles](float narrow) { return !std::isnan(narrow) && doubles.contains(narrow) ? doubles.at(narrow) : narrow; };
}

}  // namespace onnx_resume
