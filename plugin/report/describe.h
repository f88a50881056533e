#pragma once

#include "base/json.h"
#include "optimizers/run.h"

namespace onnx_resume::report {

// Each is a reason, or empty.
struct Obstacles {
  std::string to_resume = {};
  std::string to_optimizer = {};  // The run then has only the weights, and its step says nothing.

  // For a text that holds only if the optimizer is known.
  std::string OrUnknown(const std::string& text) const { return to_optimizer.empty() ? text : "unknown"; }
};

// Labels with their values.
using Fields = std::vector<std::pair<std::string, std::string>>;
Fields RunFields(const Run& run, const Obstacles& obstacles);
// For each parameter group, a heading with its fields.
std::vector<std::pair<std::string, Fields>> GroupSections(const Run& run);

// The group of each parameter, or an empty name.
std::vector<std::string> GroupNames(const Run& run);

// The table has a row for each weight, with its optimizer state.
std::vector<std::string> DescribeAsText(const Run& run, bool with_table, const Obstacles& obstacles = {});

Json DescribeAsJson(const Run& run, const Obstacles& obstacles = {});

}  // namespace onnx_resume::report
