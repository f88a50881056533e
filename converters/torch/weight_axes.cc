#include "converters/torch/weight_axes.h"

#include <absl/strings/strip.h>

namespace onnx_resume::torch {

void DescribeWeights(DescribedWeights& weights) {
  static const std::map<std::string, Strings> projections = {{"in_proj_weight", {"query", "key", "value"}},
                                                             {"in_proj_bias", {"query", "key", "value"}},
                                                             {"q_proj_weight", {"query"}},
                                                             {"k_proj_weight", {"key"}},
                                                             {"v_proj_weight", {"value"}}};
  std::map<std::string, Shape> shapes;
  for (const DescribedWeight& weight : weights) shapes[weight.name] = weight.shape;
  for (DescribedWeight& weight : weights) {
    const std::string name = ReadPath(weight.name, weight);
    const std::string layer = weight.layer_names[0];
    weight.usual = {{OutputsFirst(weight.shape.size())}, /*channels_first=*/true};
    // Hugging Face's dense layer for GPT-2.
    if (weight.layer_class == "Conv1D" && weight.shape.size() == 2) weight.unusual = {{"io"}, true};
    if (projections.contains(name)) weight.parts = projections.at(name);
    if (std::string_view attention = layer; absl::ConsumeSuffix(&attention, "out_proj")) {
      const std::string prefix(attention);
      if (!shapes.contains(prefix + "in_proj_weight") && !shapes.contains(prefix + "q_proj_weight")) continue;
      weight.parts = {"output"};
      weight.layer_names.emplace_back(absl::StripSuffix(attention, "."));
    }
    for (const std::string_view stem : {"weight_ih", "weight_hh", "bias_ih", "bias_hh"}) {
      if (!name.starts_with(stem)) continue;
      const std::string cell = name.substr(stem.size());  // Such as _l0_reverse.
      weight.parts = {stem.ends_with("ih") ? "input" : "state"};
      weight.layer_names = {layer + cell, layer};
      // A GRU's gates are reset, update, new.
      const Shape& state = shapes[std::string(absl::StripSuffix(weight.name, name)) + "weight_hh" + cell];
      if (state.size() == 2 && state[0] == 3 * state[1]) weight.gates = "rzn";
    }
  }
}

}  // namespace onnx_resume::torch
