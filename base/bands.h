#pragma once

#include <absl/functional/function_ref.h>

#include <span>
#include <vector>

#include "base/tensor.h"

namespace onnx_resume {

// The same stretch of each of several tensors.
using Band = std::vector<std::vector<double>>;

// Walks through tensors of one shape side by side, in little memory.
void ForEachBand(std::span<const Tensor> tensors, absl::FunctionRef<void(const Band&)> visit);

struct Magnitude {
  // Both leave out what is not finite.
  double norm = 0;
  double largest = 0;
  int64_t not_finite = 0;
};
Magnitude MagnitudeOf(const Tensor& tensor);

struct Gap {
  int64_t unequal = 0;  // Elements. NaN equals NaN here.
  double largest = 0;
  double scale = 0;  // The largest finite magnitude in either tensor.

  double relative() const { return largest > 0 ? largest / scale : 0; }
};
Gap GapBetween(const Tensor& a, const Tensor& b);

}  // namespace onnx_resume
