#pragma once

#include "base/json.h"
#include "optimizers/run.h"

namespace onnx_resume::report {

// Labels with their values.
using Fields = std::vector<std::pair<std::string, std::string>>;
Fields RunFields(const Run& run);
Fields GroupFields(const Run& run, const Optimizer& optimizer, const Group& group);
std::string GroupHeading(const Run& run, const Optimizer& optimizer, const Group& group);

// The group of each parameter, or an empty name.
std::vector<std::string> GroupNames(const Run& run);

// The table has a row for each weight, with its slots.
std::vector<std::string> DescribeAsText(const Run& run, bool with_table);

Json DescribeAsJson(const Run& run);

}  // namespace onnx_resume::report
