#include <algorithm>
#include <numbers>

#include "converters/keras/layers/layer_call.h"

namespace onnx_resume::keras {
namespace {

int64_t FirstSpatialAxis(LayerCall& c) { return ChannelsFirst(c) ? 2 : 1; }

Flows Flatten(LayerCall& c) {
  Value x = c.input().value;
  if (ChannelsFirst(c) && x.rank() > 2) x = MoveAxis(x, 1, -1);
  return {{ReshapeTo(x, {DimOf(x, 0), Product(DimsOf(x, 1, x.rank()))})}};
}

Flows ReshapeLayer(LayerCall& c) {
  const Value x = c.input().value;
  const Ints target = c.config.IntList("target_shape", {});
  Dims dims = {DimOf(x, 0)};
  for (const int64_t extent : target)
    dims.push_back(extent >= 0 ? extent : Product(DimsOf(x, 1, x.rank())) / -ElementCount(target));
  return {{ReshapeTo(x, dims)}};
}

Flows Permute(LayerCall& c) {
  Ints order = c.config.IntList("dims", {});
  order.insert(order.begin(), 0);
  return {{Transpose(c.input().value, order)}};
}

Flows RepeatVector(LayerCall& c) {
  const Value x = c.x(2);
  return {{ExpandTo(Unsqueeze(x, {1}), {DimOf(x, 0), c.config.Count("n"), DimOf(x, 1)})}};
}

// Pads, or with a `sign` of -1 crops. The amount is one number, one for each axis, or a pair for each axis.
Flows Border(LayerCall& c, const char* key, int64_t sign) {
  const Json& amount = c.config.Get(key);
  Dims before;
  Dims after;
  for (int64_t axis = 0; axis < c.spatial_rank(); ++axis) {
    const Json& sides = amount.is_array() && c.spatial_rank() > 1 ? amount.at(axis) : amount;
    before.emplace_back(sign * (sides.is_array() ? sides.at(0) : sides).get<int64_t>());
    after.emplace_back(sign * (sides.is_array() ? sides.at(1) : sides).get<int64_t>());
  }
  return {{Pad(c.x(c.spatial_rank() + 2), FirstSpatialAxis(c), before, after)}};
}

Flows ZeroPadding(LayerCall& c) { return Border(c, "padding", 1); }
Flows Cropping(LayerCall& c) { return Border(c, "cropping", -1); }

// The weight of an input element at the distance `d` from where an output element falls.
Value FilterWeight(const std::string& interpolation, Value d) {
  if (interpolation == "bilinear") return Relu(1 - d);
  if (interpolation == "bicubic") {
    return Where(Less(d, 1), (1.5 * d - 2.5) * d * d + 1, Where(Less(d, 2), ((-0.5 * d + 2.5) * d - 4) * d + 2, 0));
  }
  const double radius = interpolation == "lanczos3" ? 3 : 5;
  const Value angle = d * std::numbers::pi;
  const Value weight = radius * Emit("Sin", {angle}) * Emit("Sin", {angle / radius}) / Square(angle);
  return Where(Greater(d, radius), 0, Where(Greater(d, 1e-3), weight, 1));
}

// As a product with a matrix of weights, which a runtime folds into a constant when the size is fixed.
Value Interpolate(LayerCall& c, Value x, int64_t axis, int64_t factor, const std::string& interpolation) {
  const Dim extent = DimOf(x, axis);
  const Value outputs = ToFloat(Iota(c.builder(), extent * factor));
  const auto scale = static_cast<double>(factor);
  // Standalone Keras and TensorFlow 1 align the corners of the first elements, and not their centres.
  const Dialect& dialect = c.dialect();
  if (dialect.inside_tensorflow && !dialect.AtLeast(2, 3)) {
    Refuse(Unsupported("TensorFlow 1 and 2 interpolate differently, and both wrote this file's version number."));
  }
  Value positions = dialect.standalone() ? outputs / scale : (outputs + 0.5) / scale - 0.5;
  // TensorFlow looks its cubic weights up in a table.
  if (interpolation == "bicubic" && c.dialect().on_tensorflow()) positions = Emit("Round", {positions * 1024}) / 1024;
  const Value weights =
      FilterWeight(interpolation, Abs(Unsqueeze(ToFloat(Iota(c.builder(), extent)), {1}) - positions));
  return MoveAxis(MatMul(MoveAxis(x, axis, -1), weights / Sum(weights, {0})), -1, axis);
}

Flows UpSampling(LayerCall& c) {
  Value x = c.x(c.spatial_rank() + 2);
  const Ints factors = c.config.IntList("size", Ints(c.spatial_rank(), 2), c.spatial_rank());
  const std::string interpolation =
      c.config.Choice("interpolation", {"nearest", "bilinear", "bicubic", "lanczos3", "lanczos5"});
  if (interpolation == "bicubic" && c.dialect().backend == "torch")
    Refuse(Unsupported("the torch backend has a cubic filter of its own."));
  for (int64_t i = 0; i < c.spatial_rank(); ++i) {
    const int64_t axis = FirstSpatialAxis(c) + i;
    x = interpolation == "nearest" ? RepeatEach(x, axis, factors.at(i))
                                   : Interpolate(c, x, axis, factors.at(i), interpolation);
  }
  return {{x}};
}

}  // namespace

std::vector<LayerEntry> ReshapingLayers() {
  return {
      {"Flatten", Flatten},           {"Permute", Permute},           {"RepeatVector", RepeatVector},
      {"Reshape", ReshapeLayer},      {"Cropping1D", Cropping},       {"Cropping2D", Cropping},
      {"Cropping3D", Cropping},       {"UpSampling1D", UpSampling},   {"UpSampling2D", UpSampling},
      {"UpSampling3D", UpSampling},   {"ZeroPadding1D", ZeroPadding}, {"ZeroPadding2D", ZeroPadding},
      {"ZeroPadding3D", ZeroPadding},
  };
}

}  // namespace onnx_resume::keras
