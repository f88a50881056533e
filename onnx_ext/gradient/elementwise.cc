#include <numbers>

#include "onnx_ext/gradient/rules.h"
#include "onnx_ext/graph/written_gradient.h"

namespace onnx_resume {
namespace {

using B = const Backward&;

Value Back(B b, Value gradient) { return Unbroadcast(gradient, b.x, b.y.shape()); }
Value Zero(B /*b*/) { return {}; }
double Float(B b, const std::string& key, float fallback) { return b.node.Get(key, fallback); }
Value IfPositive(B b, Operand then, Operand otherwise) { return Where(Greater(b.x, 0), then, otherwise); }

Value Power(B b) {
  const Value base = b.In(0);
  if (b.input == 1) return Cast(Back(b, Where(Greater(base, 0), b.g * b.y * Log(base), 0)), b.x.dtype());
  if (const Tensor* known = b.builder().ConstantOf(b.In(1)); known && known->shape().empty()) {
    const double power = known->Item();
    if (power == 0) return {};
    return b.g * power * (power == 2 ? base : power == 3 ? Square(base) : Pow(base, power - 1));
  }
  const Value exponent = Cast(b.In(1), base.dtype());
  return Back(b, Where(Equal(exponent, 0), 0, b.g * exponent * Pow(base, exponent - 1)));
}

Value Multiply(B b) {
  const Value other = b.In(1 - b.input);
  if (other.Is(b.x)) return b.input == 0 ? Unexpanded(b.g) * 2 * b.x : Value();
  return Back(b, (b.builder().TypeOf(other).shape == b.y.shape() ? Unexpanded(b.g) : b.g) * other);
}

// The first input that equals the result gets the gradient, as in TensorFlow.
Value Extremum(B b) {
  Value chosen = Equal(b.x, b.y);
  for (size_t earlier = 0; earlier < b.input; ++earlier) chosen = And(chosen, Not(Equal(b.In(earlier), b.y)));
  return Back(b, Where(chosen, b.g, 0));
}

Value Clip(B b) {
  const Value inside = Equal(b.In(0), b.y);
  return Back(b, Where(b.input == 0 ? inside : And(Not(inside), Equal(b.x, b.y)), b.g, 0));
}

Value Dropout(B b) {
  if (b.input != 0) return {};
  if (!b.In(2)) return b.g;
  const Value kept = 1 - (b.In(1) ? Cast(b.In(1), b.x.dtype()) : b.builder().Constant(0.5, b.x.dtype()));
  return Where(b.node.out.at(1), b.g / Where(b.In(2), kept, 1), 0);
}

Value Selu(B b) {
  const double gamma = Float(b, "gamma", 1.05070102F);
  return b.g * IfPositive(b, gamma, b.y + gamma * Float(b, "alpha", 1.67326319F));
}

}  // namespace

std::vector<GradientRule> ElementwiseGradients() {
  return {
      {"Abs", [](B b) { return b.g * Sign(b.x); }},
      {"Acos", [](B b) { return -b.g / Sqrt(1 - Square(b.x)); }},
      {"Acosh", [](B b) { return b.g / Sqrt(Square(b.x) - 1); }},
      {"Asin", [](B b) { return b.g / Sqrt(1 - Square(b.x)); }},
      {"Asinh", [](B b) { return b.g / Sqrt(Square(b.x) + 1); }},
      {"Atan", [](B b) { return b.g / (1 + Square(b.x)); }},
      {"Atanh", [](B b) { return b.g / (1 - Square(b.x)); }},
      {"Add", [](B b) { return Back(b, b.g); }},
      {"Cast", [](B b) { return Cast(b.g, b.x.dtype()); }},
      {"Ceil", Zero},
      {"Clip", Clip},
      {"Cos", [](B b) { return -b.g * Emit("Sin", {b.x}); }},
      {"Cosh", [](B b) { return b.g * Emit("Sinh", {b.x}); }},
      {"Div", [](B b) { return Back(b, b.input == 0 ? b.g / b.In(1) : -(b.g / b.x) * b.y); }},
      {"Dropout", Dropout},
      {"Elu", [](B b) { return b.g * IfPositive(b, 1, b.y + Float(b, "alpha", 1)); }},
      {"Erf", [](B b) { return b.g * Exp(-Square(b.x)) * (2 * std::numbers::inv_sqrtpi); }},
      {"Exp", [](B b) { return b.g * b.y; }},
      {"EyeLike", Zero},
      {"Floor", Zero},
      {"Hardmax", Zero},
      {"HardSigmoid", [](B b) { return Where(And(Greater(b.y, 0), Less(b.y, 1)), b.g * Float(b, "alpha", 0.2F), 0); }},
      {"Identity", [](B b) { return b.g; }},
      {"LeakyRelu", [](B b) { return IfPositive(b, b.g, b.g * Float(b, "alpha", 0.01F)); }},
      {"Log", [](B b) { return b.g / b.x; }},
      {"Max", Extremum},
      {"Mean", [](B b) { return Back(b, b.g / static_cast<double>(b.node.inputs.size())); }},
      {"Min", Extremum},
      {"Mod", [](B b) { return Back(b, b.input == 0 ? b.g : -b.g * Emit("Round", {(b.In(0) - b.y) / b.x})); }},
      {"Mul", Multiply},
      {"Neg", [](B b) { return -b.g; }},
      {"Pow", Power},
      {"PRelu", [](B b) { return b.input == 0 ? IfPositive(b, b.g, b.g * b.In(1)) : Back(b, b.g * Min(b.In(0), 0)); }},
      {"Reciprocal", [](B b) { return -b.g * Square(b.y); }},
      {"Relu", [](B b) { return b.g * Cast(Greater(b.y, 0), b.y.dtype()); }},
      {"Round", Zero},
      {"Selu", Selu},
      {"Shrink", [](B b) { return Where(Greater(Abs(b.x), Float(b, "lambd", 0.5F)), b.g, 0); }},
      {"ThresholdedRelu", [](B b) { return Where(Greater(b.x, Float(b, "alpha", 1)), b.g, 0); }},
      {"Sigmoid", [](B b) { return b.g * b.y * (1 - b.y); }},
      {"Sign", Zero},
      {"Sin", [](B b) { return b.g * Cos(b.x); }},
      {"Sinh", [](B b) { return b.g * Emit("Cosh", {b.x}); }},
      {"Softplus", [](B b) { return b.g / (1 + Exp(-b.x)); }},
      {"Softsign", [](B b) { return b.g / Square(1 + Abs(b.x)); }},
      {"Sqrt", [](B b) { return b.g * 0.5 / b.y; }},
      {"StopGradient", Zero},
      {"Sub", [](B b) { return b.input == 0 ? Back(b, b.g) : -Back(b, b.g); }},
      {"Sum", [](B b) { return Back(b, b.g); }},
      {"Tan", [](B b) { return b.g * (1 + Square(b.y)); }},
      {"Tanh", [](B b) { return b.g * (1 - Square(b.y)); }},
      {"WithGradient", [](B b) { return b.input == 0   ? b.g
                                        : b.input == 2 ? WrittenGradient(b.node, b.g)
                                                       : Value(); }},
      {"Where", [](B b) { return Back(b, b.input == 1 ? Where(b.In(0), b.g, 0) : Where(b.In(0), 0, b.g)); }},
  };
}

}  // namespace onnx_resume
