#include "converters/assemble/export_options.h"

#include <absl/strings/str_replace.h>

#include "base/python_literal.h"
#include "base/text.h"
#include "converters/config/config.h"
#include "converters/config/options.h"

namespace onnx_resume {

namespace {

// The command gives the classes as "0=1,1=5".
Json WeightingOf(const Json& of_samples, Json of_classes) {
  if (IsGiven(of_samples) && IsGiven(of_classes))
    Refuse(Invalid("give sample weights or class weights, and not both."));
  if (IsGiven(of_samples)) return {{"sample_weight", of_samples == true ? Json(1) : of_samples}};
  if (!IsGiven(of_classes)) return nullptr;
  if (of_classes.is_string()) of_classes = Member(ParseCall("classes:" + of_classes.get<std::string>()), "kwargs");
  for (const auto& [key, weight] : of_classes.items()) {
    if (!of_classes.is_object() || !ParseWholeNumber(key) || !weight.is_number() ||
        !std::isfinite(weight.get<double>()))
      Refuse(Invalid("class weights go from a class's number to its weight, as in 0=1,1=5."));
  }
  return {{"class_weight", of_classes}};
}

// The command gives a list of NAME=VALUE.
Json FeedsOf(const Json& given) {
  if (!given.is_array()) return given;
  Json feeds = Json::object();
  for (const std::string feed : given) {
    const size_t split = feed.rfind('=');
    const std::optional<Json> value = ParsePythonLiteral(feed.substr(split + 1));
    if (split == std::string::npos || !value)
      Refuse(Invalid("--feed '", feed, "' is not of the form keep_prob=0.5, is_training=True or y=[None,10]."));
    feeds[feed.substr(0, split)] = *value;
  }
  return feeds;
}

}  // namespace

bool IsGiven(const Json& value) {
  return value.is_string() ? !value.get<std::string>().empty() : !value.empty() && value != false;
}

std::string OptionName(const std::string& key, bool as_keyword) {
  return as_keyword ? "`" + key + "`" : "--" + absl::StrReplaceAll(key, {{"_", "-"}});
}

ExportOptions OptionsFromJson(const Json& json) {
  Config c(json);
  const Json& schedule = c.Get("schedule");
  ExportOptions options{.model_config = c.Get("model_config"),
                        .loss = At("the loss", [&] { return WithSettingsInPlace(c.Get("loss"), /*is_call=*/false); }),
                        .optimizer = At("the optimizer", [&] { return WithSettingsInPlace(c.Get("optimizer")); }),
                        .param_names = c.Texts("param_names"),
                        .no_decay = c.Texts("no_decay"),
                        .keras_backend = c.Text("keras_backend"),
                        .weighting = WeightingOf(c.Get("sample_weight"), c.Get("class_weight")),
                        .graph = c.Text("graph"),
                        .schedule = schedule.is_string()
                                        ? At("the schedule", [&] { return ParseCall(schedule.get<std::string>()); })
                                        : WithSettingsInPlace(schedule),
                        .freeze = c.Texts("freeze"),
                        .train = c.Texts("train"),
                        .padding_rows = c.Texts("padding_idx"),
                        .ignore_keys = c.Texts("ignore_key"),
                        .plain_loop = c.Flag("plain_loop"),
                        .fresh_optimizer = c.Flag("fresh_optimizer"),
                        .no_graph = c.Flag("no_graph")};
  if (c.Has("loss_factor")) options.loss_factor = c.Number("loss_factor");
  if (c.Has("learning_rate")) options.learning_rate = c.Number("learning_rate");
  if (c.Has("average_decay")) options.average_decay = c.Number("average_decay");
  if (const double decay = options.average_decay.value_or(0); !(decay >= 0 && decay < 1))
    Refuse(Invalid("average_decay must be at least 0 and below 1, such as 0.999."));
  options.feeds = FeedsOf(c.Get("feed"));
  if (c.Has("steps_per_epoch")) options.steps_per_epoch = c.Count("steps_per_epoch");
  if (c.Has("clip_global_norm")) options.clip_global_norm = c.Number("clip_global_norm");
  if (options.clip_global_norm.value_or(0) < 0) Refuse(Invalid("clip_global_norm must be 0 or more."));
  c.Finish();
  return options;
}

}  // namespace onnx_resume
