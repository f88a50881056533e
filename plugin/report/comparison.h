#pragma once

#include "converters/matching/differences.h"

namespace onnx_resume::report {

// All that `diff` reports: the Differences, or else those of the algorithms and the graphs.
std::vector<Difference> Compare(DescribedRun a, DescribedRun b, double tolerance);

Json ToJson(const std::vector<Difference>& differences);

}  // namespace onnx_resume::report
