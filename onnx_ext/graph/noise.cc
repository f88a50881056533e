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

// Sums of two numbers below it have a product that is exact in float32.
constexpr double kGridLevels = 2048;

// How many leading axes number the rows of a grid. 0 where a draw for each element costs little, or where the rate is
// too near 0 or 1 for so few levels.
size_t RowAxesOf(const Dims& dims, double rate) {
  constexpr int64_t kLeastColumns = 64;
  constexpr int64_t kLeastElements = 4096;
  constexpr double kLeastShare = 1.0 / 64;
  if (std::min(rate, 1 - rate) < kLeastShare || (AllKnown(dims) && Product(dims).number() < kLeastElements)) return 0;
  int64_t columns = 1;
  for (size_t axis = dims.size(); axis-- > 0;) {
    if (!dims[axis].known() || (columns *= dims[axis].number()) >= kLeastColumns) return axis;
  }
  return 0;
}

Value Fraction(Value x) { return x - Floor(x); }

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

// An element is (a + b)(c + d) modulo 2048, where its row gives a and c, and its column b and d. The second factor is
// odd, so the elements of any one row or column are independent and uniform. A third number of the column moves its
// threshold by less than a level, which makes the rate exact.
Value Noise::KeptInGrid(const Dims& dims, size_t row_axes, double rate, Value item) {
  has_grids_ = true;
  const Dims column_dims(dims.begin() + static_cast<int64_t>(row_axes), dims.end());
  Dims row_dims = dims;
  std::fill(row_dims.begin() + static_cast<int64_t>(row_axes), row_dims.end(), 1);
  const Dim columns = Product(column_dims);
  const Dim count = columns * 2 + Product(row_dims);
  const Value draw = Uniform({count}, item);
  const auto part = [&](Value numbers, Dim begin, Dim end, const Dims& shape) {
    GraphBuilder& builder = BuilderOf(draw);
    return ReshapeTo(Emit("Slice", {numbers, begin.In(builder), end.In(builder)}), shape);
  };
  const auto of_columns = [&](Value numbers) { return part(numbers, 0, columns, column_dims); };
  const auto of_rows = [&](Value numbers) { return part(numbers, columns * 2, count, row_dims); };

  const Value high = Floor(draw * kGridLevels) * (1 / kGridLevels);
  const Value even = Floor(Fraction(draw * kGridLevels) * (kGridLevels / 2)) * 2;
  const Value threshold = part(rate - draw * (1 / kGridLevels), columns, columns * 2, column_dims);
  const Value first = of_rows(high) + of_columns(high);
  const Value second = of_rows(even + 1) + of_columns(even);
  return LessOrEqual(threshold, Fraction(first * second));
}

Noise::Grid Noise::GridOf(const Node& node, const Values& inputs) {
  if (!node.Is("", "LessOrEqual") || inputs.size() != 2) return {};
  const BuiltNode* fraction = MadeBy(inputs[1], "Sub");
  const BuiltNode* part = MadeBy(Unreshaped(inputs[0]), "Slice");
  const BuiltNode* moved = part ? MadeBy(part->in[0], "Sub") : nullptr;
  const BuiltNode* scaled = moved ? MadeBy(moved->in[1], "Mul") : nullptr;
  const Tensor* level = scaled ? BuilderOf(inputs[0]).ConstantOf(scaled->in[1]) : nullptr;
  if (!fraction || !MadeBy(fraction->in[1], "Floor") || !level || level->count() != 1 ||
      level->Item() != 1 / kGridLevels)
    return {};
  return {moved->in[0], Unreshaped(scaled->in[0])};
}

Value Noise::DropoutMask(const Dims& dims, double rate, Value item) {
  const size_t row_axes = RowAxesOf(dims, rate);
  if (row_axes == 0) return Where(Less(Uniform(dims, item), rate), 0, 1 / (1 - rate));
  return ToFloat(KeptInGrid(dims, row_axes, rate, item)) * (1 / (1 - rate));
}

}  // namespace onnx_resume
