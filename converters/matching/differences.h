#pragma once

#include <optional>

#include "base/bands.h"
#include "converters/matching/counterparts.h"

namespace onnx_resume {

struct Difference {
  std::string subject;
  // What each run has there, or else how two tensors' values differ.
  std::string a = {};
  std::string b = {};
  std::optional<Gap> gap = {};
  int64_t elements = 0;
};

// In the counters, in what updates each weight, and in the weights and slots. The names of groups do not count, nor
// digits of a hyperparameter beyond float32's, nor a relative Gap within `tolerance`.
std::vector<Difference> Differences(const DescribedRun& a, const DescribedRun& b, double tolerance);

}  // namespace onnx_resume
