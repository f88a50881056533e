// Keras's optimizer and schedule classes. The same tables serve to read configs and to write them.
#pragma once

#include "converters/config/stock_class.h"
#include "converters/keras/optimizer/setup.h"

namespace onnx_resume::keras {

// `slots` has what a legacy optimizer calls the slots that we call otherwise.
struct OptimizerClass : StockClass {
  std::vector<Generation> generations;
  double default_rate = 1e-3;
  void (*read_rest)(Config&, KerasOptimizer&) = nullptr;  // What is not the rule's: decay, and which weight gets what.
  bool addons = false;

  bool In(Generation generation) const;
};

const std::vector<OptimizerClass>& OptimizerClasses();

const std::vector<StockClass>& ScheduleClasses();
// Each is named by the option that switches it on.
std::vector<StockClass> StepOptions(Generation generation);

// A number or a serialized schedule.
Scheduled ReadScheduled(Config& config, const char* key, std::optional<double> fallback);

}  // namespace onnx_resume::keras
