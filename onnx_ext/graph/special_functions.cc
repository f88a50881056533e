#include "onnx_ext/graph/special_functions.h"

#include <numbers>

namespace onnx_resume {
namespace {

// The highest power's coefficient comes first.
Value Horner(Value x, std::initializer_list<double> coefficients) {
  Value sum;
  for (const double each : coefficients) sum = sum ? sum * x + each : BuilderOf(x).Constant(each, x.dtype());
  return sum;
}

}  // namespace

Value LogOnePlus(Value x) {
  const Value sum = 1 + x;
  // What the sum has rounded away.
  return Log(sum) + StopGradient(Where(Less(Abs(x), 0.5), (x - (sum - 1)) / sum, 0));
}

Value ExpMinusOne(Value x) { return Tanh(x * 0.5) * (Exp(x) + 1); }

Value AngleOf(Value y, Value x) {
  const Value side = Where(Less(y, 0), -1, 1);
  const Value is_steep = Greater(Abs(y), Abs(x));
  const Value divisor = Where(is_steep, y, x);
  const Value slope = Emit("Atan", {Where(is_steep, x, y) / Where(Equal(divisor, 0), 1, divisor)});
  return Where(is_steep, side * (std::numbers::pi / 2) - slope,
               Where(Less(x, 0), slope + side * std::numbers::pi, slope));
}

// The single-precision approximation of Mike Giles.
Value InverseErf(Value x) {
  const Value w = -Log((1 - x) * (1 + x));
  const Value middle = Horner(w - 2.5, {2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
                                        -0.00125372503, -0.00417768164, 0.246640727, 1.50140941});
  const Value tail = Horner(Sqrt(Max(w, 5)) - 3, {-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844,
                                                  0.00573950773, -0.0076224613, 0.00943887047, 1.00167406, 2.83297682});
  return Where(Less(w, 5), middle, tail) * x;
}

// Stirling's series four steps further on, and the reflection for what is not positive.
Value LogGamma(Value x) {
  const Value is_positive = Greater(x, 0);
  const Value y = Where(is_positive, x, 1 - x);
  const Value z = y + 4;
  const Value series = Horner(1 / Square(z), {-1.0 / 1680, 1.0 / 1260, -1.0 / 360, 1.0 / 12}) / z;
  const Value of_y =
      (z - 0.5) * Log(z) - z + std::log(2 * std::numbers::pi) / 2 + series - Log(y * (y + 1)) - Log((y + 2) * (y + 3));
  const Value sine = Emit("Sin", {Where(is_positive, 0.5, x - Floor(x)) * std::numbers::pi});
  return Where(is_positive, of_y, std::log(std::numbers::pi) - Log(sine) - of_y);
}

}  // namespace onnx_resume
