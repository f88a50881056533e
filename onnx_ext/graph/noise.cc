#include "onnx_ext/graph/noise.h"

#include <numbers>

namespace onnx_resume {
namespace {

using namespace noise_hash;  // NOLINT(google-build-using-namespace)

Value Mix(Value x, Operand first_key, Operand second_key) { return Mod((x + first_key) * (x + second_key), kPrime); }

// Spreads neighbouring numbers over the whole range.
Value Scramble(Value x) {
  x = Mod(x, kPrime);
  for (const auto& [first_key, second_key] : kScramblingKeys) x = Mix(x, first_key, second_key);
  return x;
}

}  // namespace

Value Noise::Uniform(const Dims& dims, Value item) {
  Value key = Scramble(Scramble(Scramble(seed_) + step_) + ++streams_);
  if (item) key = Scramble(key + item);
  const auto next_key = [&] {
    key = Scramble(key + 1);
    return Mod(key, kKeyRange);
  };
  Value hash = Iota(BuilderOf(seed_), Product(dims));
  for (int round = 0; round < kRounds; ++round) {
    const Value first_key = next_key();
    hash = Mix(hash, first_key, next_key());
  }
  // The top 23 bits, so that the sum and the quotient are exact in float32.
  return ReshapeTo((ToFloat(hash / 256) + 0.5) / kLevels, dims);
}

Value Noise::IndicesOfDraw(const Node& node, const Values& inputs) {
  if (!node.Is("", "Div")) return {};
  const GraphBuilder& builder = BuilderOf(inputs.at(0));
  const Tensor* divisor = builder.ConstantOf(inputs.at(1));
  if (!divisor || divisor->count() != 1 || divisor->Item() != kLevels) return {};
  Value value = inputs[0];
  for (const char* op : {"Add", "Cast", "Div", "Mod", "Mul", "Add", "Mod", "Mul", "Add", "Mod", "Mul", "Add"}) {
    const int producer = builder.ProducerOf(value);
    if (producer < 0 || builder.node(producer).op != op) return {};
    value = builder.node(producer).in.at(0);
  }
  return value;
}

Value Noise::Normal(const Dims& dims, Value item) {
  const Value radius = Sqrt(Log(Uniform(dims, item)) * -2);
  return radius * Cos(Uniform(dims, item) * (2 * std::numbers::pi));
}

Value Noise::DropoutMask(const Dims& dims, double rate, Value item) {
  return Where(Less(Uniform(dims, item), rate), 0, 1 / (1 - rate));
}

}  // namespace onnx_resume
