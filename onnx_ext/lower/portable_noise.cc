#include "onnx_ext/lower/portable_noise.h"

#include <cmath>

#include "base/refusal.h"
#include "onnx_ext/graph/noise.h"

namespace onnx_resume {
namespace {

// A number modulo 2^31 - 1 as three digits, of 11, 10 and 10 bits. What is carried out of the last goes into the first,
// since 2^31 is 1. Nothing below reaches 2^24, so float32 is exact, in whatever order a runtime adds.
using Digits = std::array<Value, 3>;
constexpr std::array<double, 3> kBases = {2048, 1024, 1024};

// No division, which a GPU may round otherwise.
Value Quotient(Value x, double base) { return Floor(x * (1 / base)); }

// Afterwards the middle digit may still be out of its range by a few.
Digits Carried(Digits x) {
  for (const size_t i : {0, 1, 2, 0}) {
    const Value carry = Quotient(x[i], kBases[i]);
    x[i] = x[i] - carry * kBases[i];
    x[(i + 1) % 3] = x[(i + 1) % 3] + carry;
  }
  return x;
}

Digits Plus(const Digits& a, const Digits& b) { return {a[0] + b[0], a[1] + b[1], a[2] + b[2]}; }

// No digit of either may be much larger than its base.
Digits Times(const Digits& a, const Digits& b, Value addend = {}) {
  const Value first = a[0] * b[0] + (a[1] * b[2] + a[2] * b[1]) * 2;
  return Carried({addend ? first + addend : first, a[0] * b[1] + a[1] * b[0] + a[2] * b[2],
                  a[0] * b[2] + a[2] * b[0] + a[1] * b[1] * 2});
}

// The same residue less 2^31 - 1, so that adding it to carried digits keeps them small.
Digits AsKey(const Digits& x) { return {x[0] - (kBases[0] - 1), x[1] - (kBases[1] - 1), x[2] - (kBases[2] - 1)}; }

Digits Mixed(const Digits& x, const Digits& first_key, const Digits& second_key, Value addend = {}) {
  return Times(Plus(x, first_key), Plus(x, second_key), addend);
}

// Whether the digits add up to less than 0, or to 2^31 - 1 or more: 1 or -1 then, and otherwise 0.
Value PrimesToAdd(const Digits& x) {
  const Value high = x[1] + x[2] * kBases[1];
  return ToFloat(Less(high, 0)) - ToFloat(LessOrEqual(0x1p20, high + Quotient(x[0] + 1, kBases[0])));
}

// Of the residue from 0 to 2^31 - 2.
Digits Canonical(Digits x) {
  const Value primes = PrimesToAdd(x);
  x = {x[0] - primes, x[1], x[2] + primes * kBases[2]};
  for (const size_t i : {0, 1}) {
    const Value carry = Quotient(x[i], kBases[i]);
    x[i] = x[i] - carry * kBases[i];
    x[i + 1] = x[i + 1] + carry;
  }
  return x;
}

// What a round's product gains by wrapping around in int64: 2^64 is 4.
Value WrapOf(const Digits& x, const Digits& first_key, const Digits& second_key) {
  // The true sums, so with the 2^31 - 1 that AsKey has taken away.
  const Value primes = PrimesToAdd(x) + 1;
  const Digits whole = {x[0] - primes, x[1], x[2] + primes * kBases[2]};
  const Digits a = Plus(whole, first_key);
  const Digits b = Plus(whole, second_key);
  // The product less 2^63, from its top down. Once that is too large to be exact, its sign is settled.
  Value excess = (a[2] * b[2] - 0x1p21) * 1024 + (a[1] * b[2] + a[2] * b[1]);
  excess = excess * 2048 + (a[0] * b[2] + a[2] * b[0] + a[1] * b[1] * 2);
  excess = excess * 1024 + (a[0] * b[1] + a[1] * b[0]);
  return Where(Less(excess * 2048 + a[0] * b[0], 0), 0, -4);
}

Value TopBits(const Digits& x) {
  const Value primes = PrimesToAdd(x);
  return Quotient(x[0] - primes, 256) + x[1] * 8 + (x[2] + primes * kBases[2]) * 8192;
}

Digits DigitsOf(GraphBuilder& builder, int64_t number) {
  const auto prime = static_cast<int64_t>(noise_hash::kPrime);
  number = (number % prime + prime) % prime;
  const auto digit = [&](int64_t value) { return builder.Constant(static_cast<double>(value), DType::kFloat32); };
  return {digit(number & 2047), digit((number >> 11) & 1023), digit(number >> 21)};
}

Digits Scrambled(Digits x) {
  const auto key = [&](double number) { return AsKey(DigitsOf(BuilderOf(x[0]), static_cast<int64_t>(number))); };
  for (const auto& [first_key, second_key] : noise_hash::kScramblingKeys) x = Mixed(x, key(first_key), key(second_key));
  return x;
}

Value OperandOf(Value value, std::initializer_list<const char*> ops) {
  for (const char* op : ops) {
    const BuiltNode* node = MadeBy(value, op);
    if (!node) return {};
    value = node->in.at(0);
  }
  return value;
}

Value Unscrambled(Value value) { return OperandOf(value, {"Mod", "Mul", "Add", "Mod", "Mul", "Add", "Mod"}); }

// Of an int64 scalar.
Digits Residue(Value value) {
  GraphBuilder& builder = BuilderOf(value);
  if (const Tensor* known = builder.ConstantOf(value)) return DigitsOf(builder, known->ToInts().at(0));
  if (const BuiltNode* sum = MadeBy(value, "Add")) return Carried(Plus(Residue(sum->in[0]), Residue(sum->in[1])));
  const BuiltNode* mod = MadeBy(value, "Mod");
  if (const Tensor* divisor = mod ? builder.ConstantOf(mod->in[1]) : nullptr;
      divisor && divisor->Item() == noise_hash::kPrime) {
    const BuiltNode* product = MadeBy(mod->in[0], "Mul");
    if (!product) return Residue(mod->in[0]);
    const Digits first = Residue(product->in[0]);
    return Times(first, Residue(product->in[1]));
  }
  // A counter.
  const Value high = value / kBases[0];
  return Carried({ToFloat(value - high * kBases[0]), ToFloat(high), builder.Constant(0, DType::kFloat32)});
}

// A key takes a thousand nodes, so those of neighbouring layers are computed together.
std::vector<Digits> KeysFrom(Value start) {
  constexpr int64_t kTogether = 256;
  GraphBuilder& builder = BuilderOf(start);
  const BuiltNode* sum = MadeBy(start, "Add");
  const Tensor* layer = sum ? builder.ConstantOf(sum->in[1]) : nullptr;
  const int64_t number = layer ? layer->ToInts().at(0) : 0;
  Digits key = Plus(Residue(layer ? sum->in[0] : start), DigitsOf(builder, number - number % kTogether));
  key[0] = key[0] + ToFloat(Iota(builder, kTogether));
  key = Scrambled(Carried(key));
  std::vector<Digits> keys;
  for (int i = 0; i < 2 * noise_hash::kRounds; ++i) {
    key = Scrambled({key[0] + 1, key[1], key[2]});
    Digits own = Canonical(key);
    own[2] = own[2] - Quotient(own[2], kBases[2] / 2) * (kBases[2] / 2);
    for (Value& digit : own = AsKey(own)) digit = Slice(digit, 0, number % kTogether, number % kTogether + 1);
    keys.push_back(own);
  }
  return keys;
}

// 0 to count - 1. Beyond 2^24, float32 cannot count.
Digits Counting(GraphBuilder& builder, Dim count) {
  const Value zero = builder.Constant(0, DType::kFloat32);
  if (count.known() && count.number() < 0x1p24) return Carried({ToFloat(Iota(builder, count)), zero, zero});
  const auto width = static_cast<int64_t>(kBases[0]);
  const Dim rows = (count + (width - 1)) / width;
  const auto flat = [&](Value digit) {
    return Slice(ReshapeTo(ExpandTo(digit, {rows, width}), {rows * width}), 0, 0, count);
  };
  const Value high = Unsqueeze(ToFloat(Iota(builder, rows)), {1});
  const Value top = Quotient(high, kBases[1]);
  return {flat(ToFloat(Iota(builder, width))), flat(high - top * kBases[1]), flat(top)};
}

}  // namespace

Values DrawInFloats(const Node& node, const Values& inputs) {
  const auto [indices, drawn_keys] = Noise::DrawOf(node, inputs);
  if (!indices) return {};
  const Value start = Unscrambled(OperandOf(Unscrambled(OperandOf(drawn_keys[0], {"Mod"})), {"Add"}));
  if (!start) return {};
  const std::vector<Digits> keys = KeysFrom(start);
  const BuiltNode* shaped = MadeBy(indices, "Reshape");
  const bool is_computed = shaped && !IsStatic(indices.shape());
  Digits hash = Counting(BuilderOf(indices), is_computed ? Dim(shaped->in[1]) : DimOf(indices, 0));
  // In the first round, only an index above 1.9 billion could wrap.
  for (size_t i = 0; i < keys.size(); i += 2)
    hash = Mixed(hash, keys[i], keys[i + 1], i > 0 ? WrapOf(hash, keys[i], keys[i + 1]) : Value());
  return {(TopBits(hash) + 0.5) * (1 / noise_hash::kLevels)};
}

}  // namespace onnx_resume
