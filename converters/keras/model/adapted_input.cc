#include "converters/keras/model/adapted_input.h"

#include <algorithm>

#include "converters/config/config.h"
#include "onnx_ext/graph/ops.h"

namespace onnx_resume::keras {

bool CompleteInputShape(const std::vector<WeightBlock>& blocks, Json& model) {
  if (TextMember(model, "class_name") != "Sequential" || !Member(Member(model, "config"), "layers").is_array())
    return false;
  const Json layers = Untangle(model["config"]["layers"]);
  const size_t first = !layers.empty() && TextMember(layers[0], "class_name") == "InputLayer" ? 1 : 0;
  if (layers.size() <= first || TextMember(layers[first], "class_name") != "Normalization") return false;
  Config normalization(Member(layers[first], "config"));
  Json shape = Member(Member(layers[0], "config"), "batch_input_shape");
  const std::vector<StoredWeight> weights = AllWeights(blocks);
  if (normalization.Has("mean") || !shape.is_array() || weights.empty()) return false;
  Ints axes = normalization.IntList("axis", {});
  for (int64_t& axis : axes) axis = Axis(axis, std::ssize(shape));
  std::ranges::sort(axes);
  const Shape& mean = weights[0].variable.tensor.shape();
  if (mean.size() != axes.size() || std::ranges::none_of(axes, [&](int64_t axis) { return shape[axis].is_null(); }))
    return false;
  for (size_t i = 0; i < axes.size(); ++i) shape[axes[i]] = mean[i];
  for (size_t i = 0; i <= first; ++i) model["config"]["layers"][i]["config"]["batch_input_shape"] = shape;
  return true;
}

}  // namespace onnx_resume::keras
