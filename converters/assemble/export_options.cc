#include "converters/assemble/export_options.h"

#include <absl/strings/str_replace.h>

#include "converters/config/config.h"
#include "converters/config/options.h"

namespace onnx_resume {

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
  if (c.Has("steps_per_epoch")) options.steps_per_epoch = c.Count("steps_per_epoch");
  if (c.Has("clip_global_norm")) options.clip_global_norm = c.Number("clip_global_norm");
  if (options.clip_global_norm.value_or(0) < 0) Refuse(Invalid("clip_global_norm must be 0 or more."));
  c.Finish();
  return options;
}

}  // namespace onnx_resume
