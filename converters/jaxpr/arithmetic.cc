// Elementwise arithmetic, comparisons and logic.
#include <absl/strings/ascii.h>

#include <cfloat>
#include <numbers>

#include "converters/jaxpr/equation.h"
#include "onnx_ext/graph/special_functions.h"

namespace onnx_resume::jaxpr {
namespace {

Value OfSameName(E e) {
  std::string op = e.op();
  op[0] = absl::ascii_toupper(op[0]);
  return Emit(op, e.in);
}

// As the source's integer type overflows. Sums of int32 are counts and indices, which do not.
Value Wrapped(E e, Value value, bool may_be_large = false) {
  const DType own = DTypeFromName(e.source_type());
  const bool wraps = e.dtype() == DType::kInt64 && SizeOf(own) < 8 && (own != DType::kInt32 || may_be_large);
  return wraps ? Cast(Cast(value, own), DType::kInt64) : value;
}

// XLA multiplies by the reciprocal of a constant, and that decides where a staircase falls.
Value Quotient(E e) {
  const Tensor* divisor = e.builder.ConstantOf(e.in[1]);
  const float reciprocal = divisor && divisor->shape().empty() ? 1 / static_cast<float>(divisor->Item()) : NAN;
  return IsFloat(e.dtype()) && std::isnormal(reciprocal) ? e.x * reciprocal : e.x / e.in[1];
}

// At a tie each gets half of the gradient, but in TensorFlow the first gets it all.
Value Extremum(E e) {
  const Value a = e.x.dtype() == DType::kBool ? Cast(e.x, DType::kInt64) : e.x;
  const Value b = Cast(e.in[1], a.dtype());
  const Value extreme = e.op() == "max" ? Max(a, b) : Min(a, b);
  const auto is_infinite = [&](Value each) {
    const Tensor* known = e.builder.ConstantOf(each);
    return known && known->shape().empty() && std::isinf(known->Item());
  };
  if (!IsFloat(a.dtype()) || e.pass.gradients.empty() || e.pass.gradients == "tensorflow" || is_infinite(a) ||
      is_infinite(b))
    return extreme;
  return Where(Equal(a, b), a * 0.5 + b * 0.5, extreme);
}

Value Magnitude(E e) {
  return e.pass.gradients == "jax" && IsFloat(e.dtype()) ? Where(Less(e.x, 0), -e.x, e.x) : Abs(e.x);
}

Value WholePower(Value x, int64_t exponent) {
  if (exponent < 0) return 1 / WholePower(x, -exponent);
  if (exponent < 2) return exponent == 1 ? x : FullLike(x, 1);
  const Value even = Square(WholePower(x, exponent / 2));
  return exponent % 2 == 0 ? even : even * x;
}

constexpr int kMostStepsToSigmoid = 6;

// ONNX Runtime's sigmoid is off by 1e-7, which a logarithm of a small one would show.
Value WithPreciseSigmoids(Value x, int steps) {
  if (const BuiltNode* sigmoid = MadeBy(x, "Sigmoid")) return Exp(-Softplus(-sigmoid->in[0]));
  for (const char* op : {"Add", "Max", "Min", "Mul", "Sub", "Where"}) {
    const BuiltNode* node = steps > 0 ? MadeBy(x, op) : nullptr;
    if (!node) continue;
    Values inputs = node->in;
    for (Value& input : inputs) input = WithPreciseSigmoids(input, steps - 1);
    return Emit(op, inputs);
  }
  return x;
}

Value Nearest(E e) {
  if (e.Param("rounding_method") == "TO_NEAREST_EVEN") return Emit("Round", {e.x});
  const Value down = Floor(Abs(e.x));
  return Sign(e.x) * (down + ToFloat(LessOrEqual(0.5, Abs(e.x) - down)));
}

Value Comparison(E e) {
  const std::string op = e.op().substr(0, 2);
  const DType dtype = e.x.dtype() == DType::kBool ? DType::kInt64 : e.x.dtype();
  const Value a = Cast(e.x, dtype);
  const Value b = Cast(e.in[1], dtype);
  if (op == "eq" || op == "ne") return op == "eq" ? Equal(a, b) : Not(Equal(a, b));
  if (op == "lt" || op == "gt") return op == "lt" ? Less(a, b) : Less(b, a);
  return op == "le" ? LessOrEqual(a, b) : LessOrEqual(b, a);
}

Value Logical(E e) {
  if (e.dtype() == DType::kBool) return OfSameName(e);
  std::string op = e.op();
  op[0] = absl::ascii_toupper(op[0]);
  return Wrapped(e, Emit("Bitwise" + op, e.in));
}

Value Shifted(E e) {
  const Value factor = Cast(Pow(2, ToDouble(Min(e.in[1], 62))), DType::kInt64);
  if (e.op() == "shift_left") return Wrapped(e, e.x * factor, /*may_be_large=*/true);
  const size_t bits = 8 * SizeOf(DTypeFromName(e.source_type()));
  if (bits == 64 && e.op() == "shift_right_logical")
    Refuse(Unsupported("shifts are supported only for integers of up to 32 bits."));
  const Value x = e.op() == "shift_right_logical" ? Mod(e.x, std::ldexp(1, static_cast<int>(bits))) : e.x;
  return Wrapped(e, (x - Mod(x, factor)) / factor, /*may_be_large=*/true);
}

Value Chosen(E e) {
  if (e.in.size() == 3 && e.x.dtype() == DType::kBool) return Select(e.x, e.in[2], e.in[1]);
  Value chosen = e.in.at(1);
  for (size_t i = 2; i < e.in.size(); ++i) chosen = Select(Equal(e.x, static_cast<double>(i - 1)), e.in[i], chosen);
  return chosen;
}

Value Polynomial(E e) {
  Value sum = e.in.back();
  for (size_t i = e.in.size() - 2; i > 0; --i) sum = sum * e.x + e.in[i];
  return ExpandTo(sum, e.dims());
}

Value Literal(E e) {
  const Json& value = e.Param("value");
  if (e.dtype() == DType::kInt64) return e.builder.Constant(Tensor::FromInts({}, Ints{value.get<int64_t>()}));
  const double number = value.is_boolean() ? value.get<bool>() : value.get<double>();
  return e.builder.Constant(std::isfinite(number) ? std::clamp<double>(number, -FLT_MAX, FLT_MAX) : number, e.dtype());
}

Value Stored(E e) {
  const size_t index = e.Int("tensor");
  if (e.pass.constants.contains(index)) return e.pass.constants[index];
  return e.builder.Constant(e.pass.tensors.at(index).tensor.Cast(e.dtype()).Owned());
}

Value Converted(E e) {
  const Tensor* known = e.builder.ConstantOf(e.x);
  if (known && known->shape().empty() && IsFloat(e.dtype())) return e.builder.Constant(known->Item(), e.dtype());
  return Wrapped(e, Cast(e.x, e.dtype()));
}

// Rematerialization uses it to round to the type that a value has already.
Value WithPrecision(E e) {
  const std::pair bits(e.Int("exponent_bits"), e.Int("mantissa_bits"));
  if (e.source_type() != "float32" || bits.second >= 23) return e.x;
  if (bits != std::pair<int64_t, int64_t>(8, 7) && bits != std::pair<int64_t, int64_t>(5, 10))
    Refuse(Unsupported("rounding is supported only to bfloat16 and float16."));
  return ToFloat(Cast(e.x, bits.first == 8 ? DType::kBFloat16 : DType::kFloat16));
}

}  // namespace

Table ArithmeticPrimitives() {
  return {
      {"literal", Literal},
      {"constant", Stored},
      {"dim_as_value", [](E e) { return ScalarOf(e.builder, e.ExtentOf(e.Param("dim")), DType::kInt64); }},
      {"convert_element_type", Converted},
      {"reduce_precision", WithPrecision},
      {"stop_gradient", [](E e) { return IsFloat(e.dtype()) ? StopGradient(e.x) : e.x; }},
      {"acos acosh asin asinh atan atanh ceil cos cosh erf exp floor relu sign sin sinh sqrt tan tanh", OfSameName},
      {"add add_any", [](E e) { return Wrapped(e, e.x + e.in[1]); }},
      {"sub", [](E e) { return Wrapped(e, e.x - e.in[1]); }},
      {"mul", [](E e) { return Wrapped(e, e.x * e.in[1], /*may_be_large=*/true); }},
      {"neg", [](E e) { return Wrapped(e, -e.x); }},
      {"div", Quotient},
      {"rem",
       [](E e) { return IsFloat(e.dtype()) ? Emit("Mod", e.in, {{"fmod", 1}}) : e.x - e.x / e.in[1] * e.in[1]; }},
      {"fma fmuladd", [](E e) { return e.x * e.in[1] + e.in[2]; }},
      {"polynomial", Polynomial},
      {"max min", Extremum},
      {"clamp", [](E e) { return Min(e.in[2], Max(e.x, e.in[1])); }},
      {"abs", Magnitude},
      {"pow", [](E e) { return Pow(e.x, Cast(e.in[1], e.dtype())); }},
      {"integer_pow", [](E e) { return WholePower(e.x, e.Int("y")); }},
      {"square", [](E e) { return Square(e.x); }},
      {"one_minus_square", [](E e) { return (1 + e.x) * (1 - e.x); }},
      {"rsqrt", [](E e) { return 1 / Sqrt(e.x); }},
      {"cbrt", [](E e) { return Sign(e.x) * Pow(Abs(e.x), 1.0 / 3); }},
      {"exp2", [](E e) { return Pow(2, e.x); }},
      {"log2", [](E e) { return Log(e.x) * std::numbers::log2e; }},
      {"log", [](E e) { return Log(WithPreciseSigmoids(e.x, kMostStepsToSigmoid)); }},
      {"log1p", [](E e) { return LogOnePlus(e.x); }},
      {"expm1", [](E e) { return ExpMinusOne(e.x); }},
      {"logistic", [](E e) { return Sigmoid(e.x); }},
      {"erfc", [](E e) { return 1 - Emit("Erf", {e.x}); }},
      {"erf_inv", [](E e) { return InverseErf(e.x); }},
      {"lgamma", [](E e) { return LogGamma(e.x); }},
      {"atan2", [](E e) { return AngleOf(e.x, e.in[1]); }},
      {"nextafter", [](E e) { return StopGradient(e.x + Sign(e.in[1] - e.x) * Max(Abs(e.x) * 0x1.01p-24, FLT_MIN)); }},
      {"round", Nearest},
      {"is_finite", [](E e) { return LessOrEqual(Abs(e.x), FLT_MAX); }},
      {"eq ne lt le gt ge eq_to lt_to le_to", Comparison},
      {"and or xor not", Logical},
      {"shift_left shift_right_arithmetic shift_right_logical", Shifted},
      {"select_n", Chosen},
  };
}

}  // namespace onnx_resume::jaxpr
