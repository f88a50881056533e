#pragma once

#include <map>
#include <string>

#include "base/json.h"

namespace onnx_resume {

// Where a run came from. No step depends on it. Whatever is empty or null is not known.
struct Source {
  std::string framework;
  std::string format;
  std::string version;
  std::string written_by;
  std::string backend;
  std::string optimizer;
  // In which it computed, such as "float32" or "mixed_bfloat16". A run computes in float32.
  std::string precision;

  // As the source wrote them, so that `import` can write them again.
  Json loss;
  Json loss_weights;
  Json weighting;  // The `sample_weight` or `class_weight` that its loss takes, as in ExportOptions.
  Json model_config;
  Json optimizer_config;
  Json history;
  // Of its state dicts: each weight's names, and each optimizer's class, groups, schedulers and numbering.
  Json layout;
  // How a live module was called, and the shapes of the example.
  Json call;
  // Of a job: what `import` needs to write for its "trainer" or "lightning" again, and its "accumulation".
  Json loop;
  // What it called its schedules. See converters/config/schedule_origin.h.
  Json schedules;
  // The run's settings have changed since, so those in the layout are out of date.
  bool settings_edited = false;

  // For each weight, the index of the host's tensor that it came from, if the host has asked.
  Json origins;
  // Whatever else a host wants to say.
  std::map<std::string, std::string> notes;

  // Sets the text of that name, or else a note.
  void SetText(const std::string& key, const std::string& text);
};

Json SourceToJson(const Source& source);
Source SourceFromJson(const Json& json);

}  // namespace onnx_resume
