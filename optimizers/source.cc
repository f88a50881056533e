#include "optimizers/source.h"

namespace onnx_resume {
namespace {

const std::map<std::string, std::string Source::*>& TextFields() {
  static const std::map<std::string, std::string Source::*> fields = {
      {"framework", &Source::framework},   {"format", &Source::format},   {"version", &Source::version},
      {"written_by", &Source::written_by}, {"backend", &Source::backend}, {"optimizer", &Source::optimizer},
      {"precision", &Source::precision}};
  return fields;
}

constexpr std::array kJsonFields = {
    std::pair("loss", &Source::loss),          std::pair("loss_weights", &Source::loss_weights),
    std::pair("history", &Source::history),    std::pair("model_config", &Source::model_config),
    std::pair("layout", &Source::layout),      std::pair("optimizer_config", &Source::optimizer_config),
    std::pair("origins", &Source::origins),    std::pair("call", &Source::call),
    std::pair("loop", &Source::loop),          std::pair("weighting", &Source::weighting),
    std::pair("schedules", &Source::schedules)};

}  // namespace

void Source::SetText(const std::string& key, const std::string& text) {
  (TextFields().contains(key) ? this->*TextFields().at(key) : notes[key]) = text;
}

Json SourceToJson(const Source& source) {
  Json json = Json::object();
  for (const auto& [key, field] : TextFields()) {
    if (!(source.*field).empty()) json[key] = source.*field;
  }
  for (const auto& [key, field] : kJsonFields) {
    if (!(source.*field).is_null()) json[key] = WithoutInfinities(source.*field);
  }
  if (source.settings_edited) json["settings_edited"] = true;
  if (!source.notes.empty()) json["notes"] = source.notes;
  return json;
}

Source SourceFromJson(const Json& json) {
  Source source;
  for (const auto& [key, field] : TextFields()) source.*field = json.value(key, "");
  for (const auto& [key, field] : kJsonFields) source.*field = Member(json, key);
  source.settings_edited = json.value("settings_edited", false);
  source.notes = json.value("notes", source.notes);
  return source;
}

}  // namespace onnx_resume
