// The losses that --loss may name for any graph. They have PyTorch's names and settings.
#pragma once

#include "converters/config/config.h"
#include "converters/graph/forward.h"

namespace onnx_resume {

struct NamedLossCall {
  Config config;
  Value prediction;
  std::string target_name;
  Network& network;
  Run& run;
  // torch's classes and functions have it at 1. Our short names have it last.
  int64_t class_axis;
};

struct NamedLoss {
  std::string_view name;
  std::vector<std::string_view> short_names;
  Value (*compute)(NamedLossCall&);
};
const std::vector<NamedLoss>& NamedLosses();

// A loss of another vocabulary, or nothing if it has none of that name. It declares the target.
using OtherLoss = Value (*)(const Json& loss, Value prediction, const std::string& target, Network&, Run&);

// Sets the network's loss: an output of the graph, or losses on its outputs.
void AddLoss(const Json& given, OtherLoss other, Forward& forward, Run& run);

}  // namespace onnx_resume
