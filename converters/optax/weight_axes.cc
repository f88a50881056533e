#include "converters/optax/weight_axes.h"

#include <absl/strings/strip.h>

#include <algorithm>

#include "converters/keras/weight_axes.h"

namespace onnx_resume::optax {

void DescribeWeights(DescribedWeights& weights) {
  // NNX has each array in a box. Otherwise Flax and Haiku name and lay out their weights as Keras does.
  const std::string box =
      std::ranges::all_of(weights, [](const auto& weight) { return weight.name.ends_with("/value"); }) ? "/value" : "";
  for (DescribedWeight& weight : weights) weight.name = std::string(absl::StripSuffix(weight.name, box));
  keras::DescribeWeights(weights);
  for (DescribedWeight& weight : weights) {
    // Equinox has the outputs and the channels first, but a tree that is written by hand may use its word too.
    if (weight.name.ends_with("weight") && weight.shape.size() >= 2)
      weight.unusual = {{OutputsFirst(weight.shape.size())}, /*channels_first=*/true};
    weight.name += box;
  }
}

}  // namespace onnx_resume::optax
