#include "onnx_ext/graph/noise.h"

#include <algorithm>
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

Noise::Draw Noise::DrawOf(const Node& node, const Values& inputs) {
  // The first operand of such a node, if its second is that number.
  const auto before = [](const Values& operands, double number) {
    const Tensor* known = operands.size() == 2 ? BuilderOf(operands[1]).ConstantOf(operands[1]) : nullptr;
    return known && known->shape().empty() && known->Item() == number ? operands[0] : Value();
  };
  const auto operands_of = [](Value value, const char* op) {
    const BuiltNode* maker = MadeBy(value, op);
    return maker && maker->Int("fmod") == 0 ? maker->in : Values();
  };
  if (!node.Is("", "Div") || inputs.at(0).dtype() != DType::kFloat32) return {};
  const Values level = operands_of(before(operands_of(before(inputs, kLevels), "Add"), 0.5), "Cast");
  Draw draw{before(operands_of(level.empty() ? Value() : level[0], "Div"), 256)};
  for (int round = 0; round < kRounds; ++round) {
    const Values factors = operands_of(before(operands_of(draw.indices, "Mod"), kPrime), "Mul");
    if (factors.empty()) return {};
    const Values first = operands_of(factors[0], "Add");
    const Values second = operands_of(factors[1], "Add");
    if (first.empty() || second.empty() || !first[0].Is(second[0]) || first[0].dtype() != DType::kInt64) return {};
    draw.indices = first[0];
    draw.keys.insert(draw.keys.begin(), {first[1], second[1]});
  }
  const auto is_scalar = [](Value key) { return BuilderOf(key).TypeOf(key).shape == Shape(); };
  return std::ranges::all_of(draw.keys, is_scalar) ? draw : Draw();
}

Value Noise::Normal(const Dims& dims, Value item) {
  const Value radius = Sqrt(Log(Uniform(dims, item)) * -2);
  return radius * Cos(Uniform(dims, item) * (2 * std::numbers::pi));
}

Value Noise::DropoutMask(const Dims& dims, double rate, Value item) {
  return Where(Less(Uniform(dims, item), rate), 0, 1 / (1 - rate));
}

}  // namespace onnx_resume
