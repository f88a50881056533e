// What a weight means, in terms that belong to no framework. A dialect says it, and matching works from it.
#pragma once

#include <optional>

#include "onnx_ext/model.h"

namespace onnx_resume {

// A letter for each axis: 'o' for outputs, 'i' for inputs and 's' for a spatial axis. Neighbors with 'o' or 'i' are
// factors of one axis, as attention heads and their width are: "ioo". A transposed convolution has the letters of the
// convolution that it transposes. Empty if nothing is known, and the weight is then taken as it lies.
using Axes = std::string;

struct Layout {
  // The likeliest first. Where a name leaves several, the other model's shapes decide.
  std::vector<Axes> readings;
  // Where a feature map has its channels when it is flattened into the weight's inputs.
  bool channels_first = false;
};

enum class Role : uint8_t { kWeight, kBias, kMean, kVariance };

struct DescribedWeight {
  std::string name;
  Shape shape;
  bool trainable = false;
  std::string layer_class = {};  // If the host knows it.

  Strings layer_names = {};  // Its own layer's, and then that of the layer which it is a part of.
  Role role = Role::kWeight;
  Layout usual = {};
  // What holds instead if the weight departs from its dialect's habit, as a node or a class suggests.
  std::optional<Layout> unusual = {};
  // Its job in an attention layer (query, key, value, output) or a recurrent one (input, state). Several jobs are
  // packed along the first axis, unless the weight is the sum of one weight for each.
  Strings parts = {};
  bool sums_parts = false;
  std::string gates = {};  // A letter for each gate along its outputs, where frameworks disagree on the order.
};

using DescribedWeights = std::vector<DescribedWeight>;

// Fills in what the words of `path` tell in any framework: the layer and the role. Returns the last word.
std::string ReadPath(std::string_view path, DescribedWeight& weight);

// The transposition from one layout to another that has the same letters.
Ints OrderBetween(const Axes& from, const Axes& to);

// "ois" and so on: the layout of ONNX's Conv.
Axes OutputsFirst(size_t rank);

}  // namespace onnx_resume
