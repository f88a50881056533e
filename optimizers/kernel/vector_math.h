// Functions of vectors, to within a few units in the last place, and with the same bits at any width.
#pragma once

#include <bit>
#include <initializer_list>
#include <numbers>

#include "optimizers/kernel/simd.h"

namespace onnx_resume {

template <typename V>
struct VectorMath {
  using Vector = V::Vector;
  using Bits = V::Bits;

  static void Exp(Vector& x) {
    // A product that underflows is slow, so what must come to 0 takes no part.
    const Vector given = x;
    const Vector least = Vector{} - 104;
    V::Choose(If::kLess, x, given, least, Vector{}, x);
    Bits power;
    Reduce(x, power, -104, 89);
    // Two factors reach the subnormal numbers and infinity.
    const Bits half = power >> 1;
    x = (x + 1) * reinterpret_cast<Vector>((half + 127) << 23) * reinterpret_cast<Vector>((power - half + 127) << 23);
    V::Choose(If::kLess, x, given, least, Vector{}, x);
  }

  static void Floor(Vector& x) {
    // From it on, every float is whole.
    constexpr float kWhole = 0x1p23F;
    Vector size = x;
    V::Abs(size);
    const Bits sign = reinterpret_cast<Bits>(x) & INT32_MIN;
    auto nearest = reinterpret_cast<Vector>(reinterpret_cast<Bits>(size + kWhole - kWhole) | sign);
    V::Choose(If::kLess, nearest, x, nearest, nearest - 1, nearest);
    V::Choose(If::kLess, x, size, Vector{} + kWhole, nearest, x);
  }

  static void Sigmoid(Vector& x) {
    Exp(x = -x);
    x = 1 / (x + 1);
  }

  // (exp(2x) - 1) / (exp(2x) + 1), without subtracting numbers that are nearly equal.
  static void Tanh(Vector& x) {
    Bits power;
    Reduce(x += x, power, -40, 40);
    const auto scale = reinterpret_cast<Vector>((power + 127) << 23);
    x = x * scale + (scale - 1);
    x /= x + 2;
  }

  // The tanh of a polynomial, which was fitted for the least relative error up to 4. There the result rounds to 1.
  static void Erf(Vector& x) {
    Clamp(x, -4, 4);
    const Vector square = x * x;
    Vector sum = Vector{} + 1.37043443e-7F;
    for (const float factor : {-5.57861358e-6F, 8.70482545e-5F, -6.18108083e-4F, -1.9390446e-4F, 0.102770023F})
      sum = sum * square + factor;
    Tanh(x *= sum * square + 2 * std::numbers::inv_sqrtpi_v<float>);
  }

 private:
  // NaN stays.
  static void Clamp(Vector& x, float least, float most) {
    V::Choose(If::kLess, x, x, Vector{} + least, Vector{} + least, x);
    V::Choose(If::kLess, x, Vector{} + most, x, Vector{} + most, x);
  }

  // Afterwards the exponential of what x was is 2^power (1 + x).
  static void Reduce(Vector& x, Bits& power, float least, float most) {
    constexpr float kRounder = 0x1.8p23F;
    Clamp(x, least, most);
    const Vector shifted = x * std::numbers::log2e_v<float> + kRounder;
    power = reinterpret_cast<Bits>(shifted) - std::bit_cast<int32_t>(kRounder);
    // ln 2 in two parts, of which the first has few enough bits for an exact product.
    constexpr float kHigh = 0x1.62e4p-1F;
    constexpr auto kLow = static_cast<float>(std::numbers::ln2 - kHigh);
    x = x - (shifted - kRounder) * kHigh - (shifted - kRounder) * kLow;
    // Taylor's series up to the seventh power.
    x +=
        x * x * (1.0F / 2 + x * (1.0F / 6 + x * (1.0F / 24 + x * (1.0F / 120 + x * (1.0F / 720 + x * (1.0F / 5040))))));
  }
};

}  // namespace onnx_resume
