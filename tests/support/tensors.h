#pragma once

#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <random>

#include "base/refusal.h"
#include "base/tensor.h"

namespace onnx_resume::testing {

inline Tensor RandomTensor(const Shape& shape, std::mt19937& random, double low = -1, double high = 1) {
  std::vector<double> values(ElementCount(shape));
  for (double& value : values) value = low + (high - low) * (static_cast<double>(random()) / std::mt19937::max());
  return Tensor::FromDoubles(DType::kFloat32, shape, values);
}

// The largest difference, relative to 1 or to the expected value if that is larger. NaN if either has one.
inline double Gap(const Tensor& actual, const Tensor& expected) {
  REQUIRE(actual.shape() == expected.shape());
  const std::vector<double> a = actual.ToDoubles();
  const std::vector<double> e = expected.ToDoubles();
  double gap = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    const double each = std::abs(a[i] - e[i]) / std::max(1.0, std::abs(e[i]));
    if (!(each <= gap) && !std::isnan(gap)) gap = each;
  }
  return gap;
}

}  // namespace onnx_resume::testing
