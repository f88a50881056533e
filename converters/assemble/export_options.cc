#include "converters/assemble/export_options.h"

#include "converters/config/config.h"
#include "converters/config/options.h"

namespace onnx_resume {

ExportOptions OptionsFromJson(const Json& json) {
  Config c(json);
  const Json& schedule = c.Get("schedule");
  ExportOptions options{.model_config = c.Get("model_config"),
                        .loss = c.Get("loss"),
                        .optimizer = c.Get("optimizer"),
                        .param_names = c.Texts("param_names"),
                        .no_decay = c.Texts("no_decay"),
                        .keras_backend = c.Text("keras_backend"),
                        .graph = c.Text("graph"),
                        .schedule = schedule.is_string()
                                        ? At("the schedule", [&] { return ParseCall(schedule.get<std::string>()); })
                                        : schedule,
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
  c.Finish();
  return options;
}

}  // namespace onnx_resume
