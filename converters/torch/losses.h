// PyTorch's losses, for a source graph.
#pragma once

#include "converters/config/config.h"
#include "converters/graph/forward.h"

namespace onnx_resume::torch {

struct LossCall {
  Config config;
  Value prediction;
  std::string target_name;
  Network& network;
  // torch's classes and functions have it at 1. Our short names have it last.
  int64_t class_axis;
};

struct LossEntry {
  std::string_view name;
  std::vector<std::string_view> short_names;
  Value (*compute)(LossCall&);
};
const std::vector<LossEntry>& Losses();

// Sets the network's loss: an output of the graph, or torch's or Keras's losses on its outputs.
void AddLoss(const Json& given, Forward& forward, Run& run);

}  // namespace onnx_resume::torch
