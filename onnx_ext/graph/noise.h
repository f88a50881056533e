// Random numbers that are a function of the seed, the step, the layer and the element, in standard operators.
#pragma once

#include <array>

#include "onnx_ext/graph/ops.h"

namespace onnx_resume {

// Initializers of a run that has random layers.
inline constexpr const char* kSeedName = "dropout/seed";
inline constexpr const char* kNoiseActiveName = "dropout/active";
// The metadata entry of a run that has grid masks.
inline constexpr std::pair kGridStreamEntry = {"onnx_resume.dropout_stream", "grid"};

namespace noise_hash {
// 2^31 - 1. With keys near 2^30, a product can wrap around in int64, and that is part of the stream.
inline constexpr double kPrime = 2147483647;
inline constexpr double kKeyRange = 1073741824;
inline constexpr double kLevels = 8388608;
inline constexpr int kRounds = 3;
inline constexpr std::array<std::pair<double, double>, 2> kScramblingKeys = {
    {{506952121, 97842683}, {830584367, 362437001}}};
}  // namespace noise_hash

class Noise {
 public:
  // `seed` and `step` are int64 scalars, and `active` is a bool scalar.
  Noise(Value seed, Value step, Value active) : seed_(seed), step_(step), active_(active) {}

  // Each call draws from a stream of its own. Uniform values lie in (0, 1). Within a loop, `item` tells its rounds
  // apart.
  Value Uniform(const Dims& dims, Value item = {});
  Value Normal(const Dims& dims, Value item = {});
  // 0 with the probability `rate`, and otherwise 1 / (1 - rate). A large mask is a grid: it draws only for its rows and
  // its columns, and mixes those in float32.
  Value DropoutMask(const Dims& dims, double rate, Value item = {});

  struct Draw {
    Value indices = {};
    Values keys = {};  // Two for each round, as scalars.
  };
  // Empty unless `node` gives the flat values of a uniform draw.
  static Draw DrawOf(const Node& node, const Values& inputs);

  struct Grid {
    Value rate = {};
    Value draw = {};  // The flat uniform values that it is made of.
  };
  // Empty unless `node` says which elements a grid mask keeps.
  static Grid GridOf(const Node& node, const Values& inputs);
  bool has_grids() const { return has_grids_; }

  Value seed() const { return seed_; }
  Value active() const { return active_; }

  // `noisy`, unless the run's noise is switched off.
  Value IfActive(Value noisy, Operand quiet) const { return Where(active_, noisy, quiet); }

 private:
  Value KeptInGrid(const Dims& dims, size_t row_axes, double rate, Value item);

  Value seed_;
  Value step_;
  Value active_;
  int streams_ = 0;
  bool has_grids_ = false;
};

}  // namespace onnx_resume
