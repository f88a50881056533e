#include <algorithm>

#include "converters/keras/layers/layer_call.h"
#include "converters/keras/model/regularizers.h"

namespace onnx_resume::keras {
namespace {

// The axes along which a layer's weights vary.
class Features {
 public:
  Features(Value x, const Ints& axes) : spread_(x.rank(), 1) {
    for (const int64_t axis : axes) axes_.push_back(Axis(axis, x.rank()));
    std::ranges::sort(axes_);
    for (const int64_t axis : axes_) shape_.push_back(spread_[axis] = LayerCall::Extent(x, axis));
    std::ranges::set_difference(AxisRange(0, x.rank()), axes_, std::back_inserter(others_));
  }

  const Ints& axes() const { return axes_; }
  const Ints& others() const { return others_; }
  const Shape& shape() const { return shape_; }
  // The shape with 1 for each other axis.
  const Shape& spread() const { return spread_; }
  Value Spread(Value weight) const { return weight ? Reshape(weight, spread_) : weight; }

 private:
  Ints axes_;
  Ints others_;
  Shape shape_;
  Shape spread_;
};

struct Moments {
  Value mean;
  Value variance;
};

Moments MomentsOver(Value x, const Ints& axes, Value weights = {}) {
  const auto average = [&](Value values) {
    if (!weights) return Mean(values, axes, /*keep_axes=*/true);
    return Sum(values * weights, axes, /*keep_axes=*/true) /
           (Sum(ExpandTo(weights, DimsOf(x)), axes, /*keep_axes=*/true) + 1e-7);
  };
  const Value mean = average(x);
  return {mean, average(Square(x - mean))};
}

struct Affine {
  Affine(LayerCall& c, const Features& features, const Shape& stored)
      : gamma(c.config.Flag("scale", true) ? features.Spread(c.Weight("gamma", stored)) : Value()),
        beta(c.config.Flag("center", true) ? features.Spread(c.Weight("beta", stored)) : Value()) {}

  Value operator()(Value x) const {
    if (gamma) x = x * gamma;
    return beta ? x + beta : x;
  }

  Value gamma;
  Value beta;
};

Value Standardize(Value x, const Moments& moments, double epsilon) {
  return (x - moments.mean) * (1 / Sqrt(moments.variance + epsilon));
}

// Whether the source ran TensorFlow's fused kernel, which reports the unbiased variance and ignores masks.
bool IsFused(const Dialect& dialect, const Features& features) {
  const int64_t rank = std::ssize(features.spread());
  const bool channels = features.axes() == Ints{1} || features.axes() == Ints{rank - 1};
  if (dialect.keras3() || !channels) return false;
  if (dialect.standalone()) return rank == 4 && features.axes()[0] == 3 && dialect.AtLeast(2, 1, 3);
  return rank == 4 || (rank == 5 && dialect.AtLeast(2, 5));
}

Flows BatchNormalization(LayerCall& c) {
  c.config.RequireOff({"renorm", "virtual_batch_size"});
  c.config.Ignore({"renorm_clipping", "renorm_momentum"});
  const Dialect& dialect = c.dialect();
  const Value x = c.x();
  const Features features(x, c.config.Axes(x.rank()));
  const Shape stored = features.axes().size() == 1 ? features.shape() : features.spread();
  const Affine affine(c, features, stored);
  const Moments moving = {c.Weight("moving_mean", stored, {.is_statistic = true}),
                          c.Weight("moving_variance", stored, {.is_statistic = true})};
  const bool fused = IsFused(dialect, features) && !c.config.Flag("synchronized");
  c.config.Ignore({"synchronized"});
  const double epsilon = std::max(c.config.Number("epsilon", 1e-3), fused ? 1.001e-5 : 0);
  const double momentum = c.config.Number("momentum", 0.99);
  if (!c.trainable() && dialect.inside_tensorflow && !dialect.AtLeast(2, 3)) {
    c.run().Ask(
        {"Did TensorFlow 1 write it? There a frozen BatchNormalization used the batch's statistics. Then give "
         "the model without that freezing.",
         "model-config",
         {"FILE.json"},
         "A frozen BatchNormalization uses its running statistics, as in TensorFlow 2."});
  }
  // Standalone Keras normalizes by the batch even when the layer is frozen.
  if (!c.training || (!c.trainable() && !dialect.standalone())) {
    return {{affine(Standardize(x, {features.Spread(moving.mean), features.Spread(moving.variance)}, epsilon))}};
  }

  const bool masked = c.mask() && !fused && dialect.AtLeast(2, 12);
  const Moments batch = MomentsOver(x, features.others(), masked ? Unsqueeze(ToFloat(c.mask()), {-1}) : Value());
  const Value samples = ScalarOf(c.builder(), Product(DimsOf(x)) / ElementCount(stored), DType::kFloat32);
  Value variance = fused ? batch.variance * (samples / Max(samples - 1, 1)) : batch.variance;
  Value share = c.builder().Constant(1 - momentum, DType::kFloat32);
  if (dialect.standalone() && dialect.AtLeast(2, 1, 3)) {
    variance = variance * (samples / (samples - (1 + epsilon)));
    if (!dialect.AtLeast(2, 2, 5)) {
      c.run().Assume(
          "This Keras corrects the bias of running statistics by a count that it does not save, and loses it on "
          "loading "
          "too. The run takes its step for it, which no loss in training reads.");
      share = share / (1 - Pow(momentum, ToFloat(c.network().step + 1)));
    }
  }
  const auto move = [&](const char* role, Value stored_value, Value sample) {
    const Value latest = c.Latest(role, stored_value);
    c.MoveStatistic(role, latest + (Reshape(sample, stored) - latest) * share);
  };
  if (c.trainable() || !dialect.AtLeast(2, 1, 3)) {
    move("moving_mean", moving.mean, batch.mean);
    move("moving_variance", moving.variance, variance);
  }
  return {{affine(Standardize(x, batch, epsilon))}};
}

Flows LayerNormalization(LayerCall& c) {
  const Value x = c.x();
  const Features features(x, c.config.Axes(x.rank()));
  Moments moments = MomentsOver(x, features.axes());
  if (c.config.Flag("rms_scaling")) {
    c.config.Set("scale", true);
    c.config.Set("center", false);
    moments.mean = c.builder().Constant(0, DType::kFloat32);
  }
  return {{Affine(c, features, features.shape())(Standardize(x, moments, c.config.Number("epsilon", 1e-3)))}};
}

Flows RmsNormalization(LayerCall& c) {
  const Value x = c.x();
  const Features features(x, c.config.Axes(x.rank()));
  const Value root = Sqrt(Mean(Square(x), features.axes(), /*keep_axes=*/true) + c.config.Number("epsilon", 1e-6));
  return {{x / root * features.Spread(c.Weight("scale", features.shape()))}};
}

Flows GroupNormalization(LayerCall& c) {
  const Value x = c.x();
  const Features features(x, {c.config.Int("axis", -1)});
  if (c.mask() && !c.dialect().keras3() && c.dialect().AtLeast(2, 14)) Refuse(Unsupported("it gets a mask."));
  const int64_t channels = features.shape()[0];
  const int64_t groups = c.config.Int("groups", 32) == -1 ? channels : c.config.Count("groups", 32);
  const Value channels_first = MoveAxis(x, features.axes()[0], 1);
  const Value grouped = ReshapeTo(channels_first, {DimOf(x, 0), groups, Product(DimsOf(x, 1, x.rank())) / groups});
  const Value standardized = Standardize(grouped, MomentsOver(grouped, {2}), c.config.Number("epsilon", 1e-3));
  return {{Affine(c, features,
                  {channels})(MoveAxis(ReshapeTo(standardized, DimsOf(channels_first)), 1, features.axes()[0]))}};
}

Flows Normalization(LayerCall& c) {
  const Value x = c.x();
  const Features features(x, c.config.IntList("axis", c.config.Mentions("axis") ? Ints{} : Ints{-1}));
  const bool adapted = !c.config.Has("mean");
  const auto statistic = [&](const char* role) {
    if (adapted) return features.Spread(c.Weight(role, features.shape(), {.is_statistic = true}));
    const Value given = c.builder().Constant(TensorFromJson(c.config.Get(role), DType::kFloat32));
    return features.Spread(given * Full(c.builder(), Dims(features.shape().begin(), features.shape().end()), 1));
  };
  const Value mean = statistic("mean");
  const Value deviation = Max(Sqrt(statistic("variance")), 1e-7);
  if (adapted) c.Weight("count", {}, {.is_statistic = true});
  return {{c.config.Flag("invert") ? mean + x * deviation : (x - mean) / deviation,
           c.dialect().keras3() ? c.mask() : Value()}};
}

}  // namespace

std::vector<LayerEntry> NormalizationLayers() {
  return {
      {"BatchNormalization", BatchNormalization, true},
      {"BatchNormalizationV1", BatchNormalization, true},
      {"GroupNormalization", GroupNormalization, true},
      {"LayerNormalization", LayerNormalization, true},
      {"Normalization", Normalization},
      {"RMSNormalization", RmsNormalization},
      {"UnitNormalization", [](LayerCall& c) { return Flows{{UnitNormalize(c.x(), c.config.Axes(c.x().rank()))}}; },
       true},
  };
}

}  // namespace onnx_resume::keras
