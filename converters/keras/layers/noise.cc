#include "converters/keras/layers/noise.h"

#include <cmath>

namespace onnx_resume::keras {
namespace {

// noise_shape counts from the last axis, and null stands for the input's extent.
Dims NoiseDims(LayerCall& c, Value x) {
  const Json& given = c.config.Get("noise_shape");
  if (given.is_null()) return DimsOf(x);
  Dims dims;
  for (int64_t axis = x.rank() - std::ssize(given); const Json& extent : given) {
    // A fixed batch size must not tie the graph to it.
    dims.push_back(extent.is_null() || (axis == 0 && extent != 1) ? DimOf(x, axis) : Dim(extent.get<int64_t>()));
    ++axis;
  }
  return dims;
}

Flows Drop(LayerCall& c, const Dims& dims) {
  const Value factor = DropoutFactor(c, dims, DropRate(c, "rate"));
  return {factor ? Flow{c.x() * factor} : c.input()};
}

Flows SpatialDropout(LayerCall& c) {
  c.config.Ignore({"noise_shape"});
  const Value x = c.x(c.spatial_rank() + 2);
  Dims dims(x.rank(), 1);
  const int64_t channels = ChannelsFirst(c) ? 1 : x.rank() - 1;
  dims[0] = DimOf(x, 0);
  dims[channels] = DimOf(x, channels);
  return Drop(c, dims);
}

Flows GaussianNoise(LayerCall& c) {
  const double deviation = c.config.Number("stddev");
  if (!c.training || deviation == 0) return {c.input()};
  return {{NoiseOf(c).IfActive(c.x() + NoiseOf(c).Normal(DimsOf(c.x())) * deviation, c.x())}};
}

Flows GaussianDropout(LayerCall& c) {
  const double rate = DropRate(c, "rate");
  if (!c.training || rate == 0) return {c.input()};
  const Value factor = 1 + NoiseOf(c).Normal(DimsOf(c.x())) * std::sqrt(rate / (1 - rate));
  return {{NoiseOf(c).IfActive(c.x() * factor, c.x())}};
}

// Dropped elements take SELU's limit, and an affine map restores the mean and the variance.
Flows AlphaDropout(LayerCall& c) {
  constexpr double kLimit = -1.7580993408473766;
  const double rate = DropRate(c, "rate");
  const Value x = c.x();
  const Dims dims = NoiseDims(c, x);
  if (!c.training || rate == 0) return {c.input()};
  const double scale = 1 / std::sqrt((1 - rate) * (1 + rate * kLimit * kLimit));
  const Value dropped = Where(Less(NoiseOf(c).Uniform(dims), rate), kLimit, x);
  return {{NoiseOf(c).IfActive(ReshapeTo((dropped - kLimit * rate) * scale, DimsOf(x)), x)}};
}

}  // namespace

Noise& NoiseOf(LayerCall& call) {
  call.run().Assume(
      "The source's random state is not in the file. Dropout and noise keep their distribution, but draw different "
      "random numbers.");
  return call.network().noise;
}

double DropRate(LayerCall& call, const char* key) {
  const double rate = call.config.Number(key, 0);
  if (rate < 0 || rate >= 1) Refuse(Invalid("'", key, "' is ", rate, ", but must be at least 0 and below 1."));
  return rate;
}

Value DropoutFactor(LayerCall& call, const Dims& dims, double rate) {
  if (!call.training || rate == 0) return {};
  return NoiseOf(call).IfActive(NoiseOf(call).DropoutMask(dims, rate), Full(call.builder(), dims, 1));
}

std::vector<LayerEntry> NoiseLayers() {
  return {
      {"AlphaDropout", AlphaDropout, true},
      {"Dropout", [](LayerCall& c) { return Drop(c, NoiseDims(c, c.x())); }, true},
      {"GaussianDropout", GaussianDropout, true},
      {"GaussianNoise", GaussianNoise, true},
      {"SpatialDropout1D", SpatialDropout, true},
      {"SpatialDropout2D", SpatialDropout, true},
      {"SpatialDropout3D", SpatialDropout, true},
  };
}

}  // namespace onnx_resume::keras
