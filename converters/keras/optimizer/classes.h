// Keras's optimizer and schedule classes. The same tables serve to read configs and to write them.
#pragma once

#include "converters/keras/optimizer/setup.h"

namespace onnx_resume::keras {

// A number that Keras and we only name differently.
struct Field {
  const char* keras;
  const char* ours;
  std::optional<double> fallback = {};
};

struct OptimizerClass {
  std::string_view name;
  std::string_view rule;
  std::vector<Generation> generations;
  double default_rate;
  std::vector<Field> fields;
  void (*read_rest)(Config&, KerasOptimizer&) = nullptr;
  // What a legacy optimizer calls the slots that we call otherwise.
  std::map<std::string, std::string> legacy_slots = {};
  bool addons = false;

  bool In(Generation generation) const;
};

const std::vector<OptimizerClass>& OptimizerClasses();

struct ScheduleClass {
  std::string_view name;
  std::string_view kind;
  std::vector<Field> fields;
  const char* flag = nullptr;
};

const std::vector<ScheduleClass>& ScheduleClasses();

// A number or a serialized schedule.
Scheduled ReadScheduled(Config& config, const char* key, std::optional<double> fallback);

}  // namespace onnx_resume::keras
