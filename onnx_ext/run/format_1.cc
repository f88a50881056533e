#include "onnx_ext/run/format_1.h"

#include "base/checksum.h"
#include "base/refusal.h"
#include "optimizers/source.h"

namespace onnx_resume {
namespace {

// By which `torch_layout` told whether the settings were still those of the export. A constant rate did not count.
std::string Fingerprint(Json optimizers) {
  for (Json& optimizer : optimizers) {
    for (Json& group : optimizer.at("groups")) {
      group["parameters"] = Json::array();
      if (Json& rate = group.at("learning_rate"); rate.at("schedules").empty()) rate["base"] = 0.0;
    }
  }
  const Json bare = {{"source", Json::object()},
                     {"assumptions", Json::array()},
                     {"optimizers", optimizers},
                     {"parameters", Json::array()}};
  return absl::StrCat(Xxh3()(DumpJson(bare)));
}

}  // namespace

// Its source was an object of strings, of which some were JSON.
Json MigrateFromFormat1(Json manifest) {
  Source source;
  const std::map<std::string, Json*> json_texts = {
      {"loss", &source.loss},           {"loss_weights", &source.loss_weights},
      {"history", &source.history},     {"model_config", &source.model_config},
      {"torch_layout", &source.layout}, {"optimizer_config", &source.optimizer_config}};
  for (const auto& [key, text] : manifest.at("source").get<std::map<std::string, std::string>>()) {
    // A host could put any text under any key.
    const auto json = json_texts.contains(key) ? Attempt([&] { return ParseJson(text); }) : Invalid();
    if (json.ok()) *json_texts.at(key) = *json;
    if (!json.ok()) source.SetText(key == "dtype_policy" ? "precision" : key, text);
  }
  if (source.layout.is_object()) {
    source.settings_edited = source.layout["fingerprint"] != Fingerprint(manifest.at("optimizers"));
    source.layout.erase("fingerprint");
  }
  // A note for `convert` that no formula reads, in a new run from a Keras 2 config.
  for (Json& optimizer : manifest.at("optimizers")) {
    for (Json& group : optimizer.at("groups")) group.at("rule").erase("product_per_weight");
  }
  manifest.update({{"format_version", 2}, {"source", SourceToJson(source)}, {kMigratedKey, true}});
  return manifest;
}

}  // namespace onnx_resume
