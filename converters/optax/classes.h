// Optax's transformations and schedules, by their names without "optax.".
#pragma once

#include "converters/config/stock_class.h"

namespace onnx_resume::optax {

// What scales the gradient, clips it or keeps its momentum. `slots` gives the fields of its state.
struct Transformation : StockClass {
  const char* flag = nullptr;  // An argument that is on, where one function has two of our rules.
};
const std::vector<Transformation>& Transformations();
const std::vector<StockClass>& ScheduleClasses();

}  // namespace onnx_resume::optax
