// A schedule's values by step, as few as draw its true shape.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <vector>

namespace onnx_resume::report {

struct Trace {
  struct Point {
    int64_t step;
    double value;
  };
  std::vector<Point> points;  // In order.
  int64_t turns = 0;          // The columns in which it both rises and falls.
};

// Where a column holds several steps, its lowest and its highest value are among the points. Evenly spaced samples
// would show a short cycle as another shape.
Trace TraceOf(absl::FunctionRef<double(int64_t)> value_at, int64_t first, int64_t last, int64_t columns);

}  // namespace onnx_resume::report
