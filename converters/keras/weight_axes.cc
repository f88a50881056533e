#include "converters/keras/weight_axes.h"

#include <absl/strings/strip.h>

namespace onnx_resume::keras {
namespace {

// That of a dense layer or a convolution, a depthwise convolution, and a projection into or out of several axes.
std::vector<Axes> KernelReadings(size_t rank) {
  if (rank == 2) return {"io"};
  const Axes space(rank - 2, 's');
  return {space + "io", space + "oo", "i" + Axes(rank - 1, 'o'), Axes(rank - 1, 'i') + "o"};
}

void DescribeProjection(DescribedWeight& weight, bool is_kernel) {
  const std::string layer = weight.layer_names[0];
  DescribedWeight attention;
  const std::string name = ReadPath(layer, attention);
  const bool is_output = name == "attention_output" || name == "out";
  if (!is_output && name != "query" && name != "key" && name != "value") return;
  weight.parts = {is_output ? "output" : name};
  weight.layer_names.push_back(attention.layer_names[0]);
  if (is_kernel) weight.usual.readings = {is_output ? "iio" : "ioo"};
}

void DescribeRecurrent(DescribedWeight& weight, const std::string& name, const Shape& recurrent_kernel) {
  // A GRU's gates are update, reset, new.
  if (recurrent_kernel[1] == 3 * recurrent_kernel[0]) weight.gates = "zrn";
  if (weight.role != Role::kBias) {
    weight.parts = {name == "kernel" ? "input" : "state"};
    return;
  }
  weight.parts = {"input", "state"};
  weight.sums_parts = weight.shape.size() == 1;
}

}  // namespace

void DescribeWeights(DescribedWeights& weights) {
  std::map<std::string, std::map<std::string, Shape>> layers;
  Strings names;
  for (DescribedWeight& weight : weights) {
    names.push_back(ReadPath(absl::StripSuffix(weight.name, ":0"), weight));
    layers[weight.layer_names[0]][names.back()] = weight.shape;
  }
  for (size_t i = 0; DescribedWeight& weight : weights) {
    const std::string& name = names[i++];
    std::map<std::string, Shape>& layer = layers[weight.layer_names[0]];
    const size_t rank = weight.shape.size();
    const bool is_kernel = (name.ends_with("kernel") || name == "w") && rank >= 2;
    // Any other weight may be a vector elsewhere, as the bias of several heads is.
    weight.usual.readings = is_kernel ? KernelReadings(rank) : Strings{rank == 1 ? "o" : "", Axes(rank, 'o')};
    if (!is_kernel && (weight.role != Role::kBias || rank == 0)) continue;
    if (layer["recurrent_kernel"].size() == 2) DescribeRecurrent(weight, name, layer["recurrent_kernel"]);
    if (layer["kernel"].size() == 3 && (name == "kernel" || !is_kernel)) DescribeProjection(weight, is_kernel);
  }
}

}  // namespace onnx_resume::keras
