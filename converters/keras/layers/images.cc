// Layers that prepare and augment images.
#include <algorithm>
#include <array>
#include <numbers>

#include "converters/keras/layers/noise.h"
#include "onnx_ext/expansion/expansions.h"

namespace onnx_resume::keras {
namespace {

using Range = std::array<double, 2>;

// Each function takes and gives [batch, channels, height, width].
template <Value (*kApply)(LayerCall&, Value)>
Flows OnImages(LayerCall& c) {
  return {{FromChannelsFirst(c, kApply(c, ToChannelsFirst(c, c.x(4))))}};
}

// The settings are read at inference too, where nothing uses the result.
template <Value (*kApply)(LayerCall&, Value)>
Value InTraining(LayerCall& c, Value x) {
  if (!c.dialect().AtLeast(2, 12)) Refuse(Unsupported("it augmented in other ways before Keras 2.12."));
  c.config.Ignore({"bounding_box_format"});
  const Value augmented = kApply(c, x);
  return c.training ? NoiseOf(c).IfActive(ReshapeTo(augmented, DimsOf(x)), x) : x;
}

// A pair, or one number for a range around zero.
Range RangeOf(LayerCall& c, const char* key) {
  const Json& given = c.config.Get(key);
  const double last = given.is_array() ? given.at(1).get<double>() : c.config.Number(key);
  const double first = given.is_array() ? given.at(0).get<double>() : -last;
  return {std::min(first, last), std::max(first, last)};
}

Range PixelRange(LayerCall& c) { return c.config.Has("value_range") ? RangeOf(c, "value_range") : Range{0, 255}; }

// In the shape [count, 1, 1, 1].
Value Drawn(LayerCall& c, Dim count, const Range& range) {
  const Dims dims = {count, 1, 1, 1};
  return (c.training ? NoiseOf(c).Uniform(dims) : Full(c.builder(), dims, 0)) * (range[1] - range[0]) + range[0];
}

Value Resizing(LayerCall& c, Value x) {
  c.config.RequireOff({"crop_to_aspect_ratio", "pad_to_aspect_ratio", "antialias"});
  c.config.Ignore({"fill_mode", "fill_value"});
  c.config.Choice("interpolation", {"bilinear"});
  const Dims dims = Join(DimsOf(x, 0, 2), {c.config.Count("height"), c.config.Count("width")});
  const Attributes attributes = {{"mode", "linear"}, {"coordinate_transformation_mode", "half_pixel"}};
  return ReshapeTo(Emit("Resize", {x, {}, {}, Pack(c.builder(), dims)}, attributes), dims);
}

Value CenterCrop(LayerCall& c, Value x) {
  if (!c.dialect().AtLeast(2, 7)) Refuse(Unsupported("it cropped in another way before Keras 2.7."));
  for (const int64_t axis : {2, 3}) {
    const int64_t kept = c.config.Count(axis == 2 ? "height" : "width");
    const int64_t spare = c.Extent(x, axis) - kept;
    if (spare < 0) Refuse(Unsupported("its images are smaller than the crop."));
    x = Slice(x, axis, spare / 2, spare / 2 + kept);
  }
  return x;
}

Value RandomFlip(LayerCall& c, Value x) {
  const std::string mode = c.config.Choice("mode", {"horizontal_and_vertical", "horizontal", "vertical"});
  Value flips;
  for (const int64_t axis : {3, 2}) {
    if (mode == (axis == 3 ? "vertical" : "horizontal")) continue;
    // From Keras 3.6 on, one draw decides for both axes.
    if (!flips || !c.dialect().AtLeast(3, 6)) flips = LessOrEqual(Drawn(c, DimOf(x, 0), {0, 1}), 0.5);
    x = Where(flips, Reverse(x, axis), x);
  }
  return x;
}

Value RandomBrightness(LayerCall& c, Value x) {
  const auto [low, high] = PixelRange(c);
  return Clamp(x + Drawn(c, DimOf(x, 0), RangeOf(c, "factor")) * (high - low), low, high);
}

Value RandomContrast(LayerCall& c, Value x) {
  const Json& factor = c.config.Get("factor");
  const auto side = [&](int at) { return (factor.is_array() ? factor.at(at) : factor).get<double>(); };
  const auto [low, high] = PixelRange(c);
  // Before Keras 3.6, one draw serves the whole batch.
  const Value contrast = Drawn(c, c.dialect().AtLeast(3, 6) ? DimOf(x, 0) : Dim(1), {1 - side(0), 1 + side(1)});
  const Value mean = Mean(x, {2, 3}, /*keep_axes=*/true);
  return Clamp((x - mean) * contrast + mean, low, high);
}

// Where the output's pixels lie, counted from the image's centre, in shapes that broadcast to [batch, height, width,
// 1].
struct Pixels {
  Pixels(LayerCall& c, Value x)
      : height(ScalarOf(c.builder(), DimOf(x, 2), DType::kFloat32)),
        width(ScalarOf(c.builder(), DimOf(x, 3), DType::kFloat32)),
        down(Unsqueeze(ToFloat(Iota(c.builder(), DimOf(x, 2))), {1, 2}) - (height - 1) / 2),
        across(Unsqueeze(ToFloat(Iota(c.builder(), DimOf(x, 3))), {1}) - (width - 1) / 2) {}

  Value height;
  Value width;
  Value down;
  Value across;
};

// The images at those places, which count from the centre too.
Value Sampled(LayerCall& c, Value x, const Pixels& pixels, Value down, Value across) {
  if (c.follows_trained_layer() && c.dialect().on_tensorflow())
    Refuse(Unsupported("it follows a layer that is trained, and TensorFlow only approximates its gradient."));
  const std::string fill = c.config.Choice("fill_mode", {"reflect", "nearest", "constant"});
  const double fill_value = c.config.Number("fill_value", 0);
  const Node node{.op = "GridSample",
                  .attributes = {{"mode", c.config.Choice("interpolation", {"bilinear", "nearest"})},
                                 {"padding_mode", fill == "reflect"   ? "reflection"
                                                  : fill == "nearest" ? "border"
                                                                      : "zeros"},
                                 {"align_corners", int64_t{0}}}};
  const Dims dims = {DimOf(x, 0), DimOf(x, 2), DimOf(x, 3), 1};
  const Value grid = Concat({ExpandTo(2 * across / pixels.width, dims), ExpandTo(2 * down / pixels.height, dims)}, 3);
  if (fill != "constant" || fill_value == 0) return ExpandGridSample(node, {x, grid})[0];
  return ExpandGridSample(node, {x - fill_value, grid})[0] + fill_value;
}

Value RandomRotation(LayerCall& c, Value x) {
  const Pixels at(c, x);
  const Value angle = Drawn(c, DimOf(x, 0), RangeOf(c, "factor")) * (2 * std::numbers::pi);
  const Value sine = Emit("Sin", {angle});
  return Sampled(c, x, at, sine * at.across + Cos(angle) * at.down, Cos(angle) * at.across - sine * at.down);
}

Value RandomZoom(LayerCall& c, Value x) {
  const Pixels at(c, x);
  const Value down = 1 + Drawn(c, DimOf(x, 0), RangeOf(c, "height_factor"));
  const Value across = c.config.Has("width_factor") ? 1 + Drawn(c, DimOf(x, 0), RangeOf(c, "width_factor")) : down;
  return Sampled(c, x, at, at.down * down, at.across * across);
}

Value RandomTranslation(LayerCall& c, Value x) {
  const Pixels at(c, x);
  const Value down = Drawn(c, DimOf(x, 0), RangeOf(c, "height_factor")) * at.height;
  const Value across = Drawn(c, DimOf(x, 0), RangeOf(c, "width_factor")) * at.width;
  return Sampled(c, x, at, at.down - down, at.across - across);
}

}  // namespace

std::vector<LayerEntry> ImageLayers() {
  return {
      {"CenterCrop", OnImages<CenterCrop>},
      {"RandomBrightness", OnImages<InTraining<RandomBrightness>>},
      {"RandomContrast", OnImages<InTraining<RandomContrast>>},
      {"RandomFlip", OnImages<InTraining<RandomFlip>>},
      {"RandomRotation", OnImages<InTraining<RandomRotation>>},
      {"RandomTranslation", OnImages<InTraining<RandomTranslation>>},
      {"RandomZoom", OnImages<InTraining<RandomZoom>>},
      {"Resizing", OnImages<Resizing>},
  };
}

}  // namespace onnx_resume::keras
