#include "converters/torch/aten/call.h"

namespace onnx_resume::torch::aten {
namespace {

constexpr double kUsualEpsilon = 1e-5;

Value OrFilled(C c, const std::string& key, const Dims& dims, double value) {
  return c.Has(key) ? c.Tensor(key) : Full(c.builder, dims, value);
}

Value Standardized(C c, Value x, const Ints& axes) {
  c.Ignore({"cudnn_enabled"});
  const Value centered = x - Mean(x, axes, /*keep_axes=*/true);
  return centered / Sqrt(Mean(Square(centered), axes, /*keep_axes=*/true) + c.Number("eps", kUsualEpsilon));
}

Value ScaledByChannel(C c, Value x) {
  if (c.Has("weight")) x = x * PerChannel(c.Tensor("weight"), x.rank());
  return c.Has("bias") ? x + PerChannel(c.Tensor("bias"), x.rank()) : x;
}

Value WithStoredMoments(C c, int64_t trains) {
  c.Ignore({"cudnn_enabled"});
  const Dims channels = {DimOf(c.x(), 1)};
  const Node node{.op = "BatchNormalization",
                  .outputs = Strings(trains ? 3 : 1),
                  .attributes = {{"epsilon", static_cast<float>(c.Number("eps", kUsualEpsilon))},
                                 {"momentum", static_cast<float>(1 - c.Number("momentum", 0.1))},
                                 {"training_mode", trains}}};
  return c.builder.Add(node, {c.x(), OrFilled(c, "weight", channels, 1), OrFilled(c, "bias", channels, 0),
                              c.Tensor("running_mean"), c.Tensor("running_var")})[0];
}

// The run keeps the statistics of such a node, and uses them in inference.
Value BatchNorm(C c) {
  if (c.Has("running_mean")) return WithStoredMoments(c, c.Flag("training"));
  c.Ignore({"training", "momentum"});
  Ints axes = AxisRange(1, c.x().rank());
  axes.at(0) = 0;
  return ScaledByChannel(c, Standardized(c, c.x(), axes));
}

Value InstanceNorm(C c) {
  if (!c.Flag("use_input_stats")) return WithStoredMoments(c, 0);
  if (c.Has("running_mean")) Refuse(Unsupported("it tracks running statistics. Pass track_running_stats=False."));
  c.Ignore({"momentum"});
  return ScaledByChannel(c, Standardized(c, c.x(), AxisRange(2, c.x().rank())));
}

Value GroupNorm(C c) {
  c.Ignore({"N", "C", "HxW"});
  const Value x = c.x();
  const int64_t groups = c.Int("num_groups", c.Int("group"));
  const Value grouped = ReshapeTo(x, {DimOf(x, 0), groups, Product(DimsOf(x, 1, x.rank())) / groups});
  return ScaledByChannel(c, ReshapeTo(Standardized(c, grouped, {2}), DimsOf(x)));
}

Ints NormalizedAxes(C c) { return AxisRange(c.x().rank() - std::ssize(c.Extents("normalized_shape")), c.x().rank()); }

Value LayerNorm(C c) {
  c.Ignore({"cudnn_enable"});
  const int64_t first = NormalizedAxes(c).at(0);
  Values inputs = {c.x(), OrFilled(c, "weight", DimsOf(c.x(), first, c.x().rank()), 1)};
  if (c.Has("bias")) inputs.push_back(c.Tensor("bias"));
  return Emit("LayerNormalization", inputs,
              {{"axis", first - c.x().rank()}, {"epsilon", static_cast<float>(c.Number("eps", kUsualEpsilon))}});
}

Value RmsNorm(C c) {
  const Value squares = Mean(Square(c.x()), NormalizedAxes(c), /*keep_axes=*/true);
  const Value x = c.x() / Sqrt(squares + c.Number("eps", std::numeric_limits<float>::epsilon()));
  return c.Has("weight") ? x * c.Tensor("weight") : x;
}

Value WeightNorm(C c) {
  const Value direction = c.Tensor("v");
  Ints axes = AxisRange(0, direction.rank());
  const bool keeps_one = c.Int("dim") != -1;
  if (keeps_one) std::erase(axes, c.Axis());
  return direction * (c.Tensor("g") / Sqrt(Sum(Square(direction), axes, keeps_one)));
}

}  // namespace

Operators NormalizationOperators() {
  return {
      {"batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training", BatchNorm},
      {"instance_norm", InstanceNorm},
      {"group_norm native_group_norm", GroupNorm},
      {"layer_norm native_layer_norm", LayerNorm},
      {"rms_norm", RmsNorm},
      {"_weight_norm", WeightNorm},
  };
}

}  // namespace onnx_resume::torch::aten
