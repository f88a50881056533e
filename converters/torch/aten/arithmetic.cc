// Elementwise arithmetic, comparisons and logic, on tensors and on Python's numbers.
#include <absl/strings/ascii.h>

#include <numbers>

#include "converters/torch/aten/call.h"

namespace onnx_resume::torch::aten {

namespace {

// ONNX has the same name.
Value SameName(C c) {
  std::string op = c.op();
  op[0] = absl::ascii_toupper(op[0]);
  return Emit(op, {c.PromotedX()});
}

Value Scaled(C c, const std::string& key) {
  return c.Has("alpha") ? c.Promoted(key) * c.Promoted("alpha") : c.Promoted(key);
}

Value Truncated(Value x) { return IsFloat(x.dtype()) ? Sign(x) * Floor(Abs(x)) : x; }

// With the sign of a.
Value Rest(Value a, Value b) { return IsFloat(a.dtype()) ? Emit("Mod", {a, b}, {{"fmod", 1}}) : a - a / b * b; }

// With the sign of b.
Value Remainder(Value a, Value b) {
  if (!IsFloat(a.dtype())) return Mod(a, b);
  const Value rest = Rest(a, b);
  return Where(Less(Sign(rest) * Sign(b), 0), rest + b, rest);
}

Value FloorDivide(C c) {
  const Value a = c.PromotedX();
  const Value b = c.Promoted("other");
  const Value whole = (a - Remainder(a, b)) / b;
  return IsFloat(a.dtype()) ? Floor(whole + 0.5) : whole;
}

Value Divide(C c) {
  const std::string mode = c.Text("rounding_mode");
  if (mode == "floor") return FloorDivide(c);
  const Value quotient = c.PromotedX() / c.Promoted("other");
  return mode.empty() ? quotient : Truncated(quotient);
}

Value Rounded(C c) {
  const Value x = c.x();
  if (!IsFloat(x.dtype())) return x;
  if (c.op() != "round") return c.op() == "floor" ? Floor(x) : c.op() == "ceil" ? Ceil(x) : Truncated(x);
  const double unit = std::pow(10, c.Number("decimals", 0));
  return unit == 1 ? Emit("Round", {x}) : Emit("Round", {x * unit}) / unit;
}

Value Power(C c) {
  const std::string key = c.Has("other") ? "other" : "exponent";
  const Value base = c.PromotedX();
  const double known = c.IsNumber(key) ? c.Number(key, 0) : NAN;
  return known == 2 ? Square(base) : known == 0.5 ? Sqrt(base) : Pow(base, c.Promoted(key));
}

// At a tie, each gets half of the gradient.
Value Extreme(C c, Value a, Value b, bool greatest) {
  const Value extreme = greatest ? Max(a, b) : Min(a, b);
  return c.carries_gradient && IsFloat(a.dtype()) ? Where(Equal(a, b), a * 0.5 + b * 0.5, extreme) : extreme;
}

// At a bound that is a number, the gradient is 0.
Value Clamped(C c) {
  Value x = c.PromotedX();
  for (const auto& [key, is_lower] : {std::pair("min", true), std::pair("max", false)}) {
    if (!c.Has(key)) continue;
    const Value bound = c.Promoted(key);
    x = !c.IsNumber(key) ? Extreme(c, x, bound, is_lower) : is_lower ? Max(bound, x) : Min(bound, x);
  }
  return x;
}

Value Compare(C c) {
  const auto is_double = [&](const char* key) { return c.Tensor(key).dtype() == DType::kFloat64; };
  const bool of_python = (is_double("self") || is_double("other")) && c.result_rank() == 0;
  const DType dtype = of_python                                       ? DType::kFloat64
                      : c.IsFloating("self") || c.IsFloating("other") ? DType::kFloat32
                                                                      : DType::kInt64;
  const Value a = c.Operand("self", dtype);
  const Value b = c.Operand("other", dtype);
  if (c.op() == "eq" || c.op() == "ne") return c.op() == "eq" ? Equal(a, b) : Not(Equal(a, b));
  if (c.op() == "lt" || c.op() == "gt") return c.op() == "lt" ? Less(a, b) : Less(b, a);
  return c.op() == "le" ? LessOrEqual(a, b) : LessOrEqual(b, a);
}

Value Logic(C c) {
  const std::string& op = c.op();
  const bool is_bitwise = !op.starts_with("logical") && (c.x().dtype() != DType::kBool ||
                                                         (c.Has("other") && c.Tensor("other").dtype() != DType::kBool));
  const std::string name = op.find("xor") != std::string::npos   ? "Xor"
                           : op.find("and") != std::string::npos ? "And"
                           : op.find("or") != std::string::npos  ? "Or"
                                                                 : "Not";
  const DType dtype = is_bitwise ? DType::kInt64 : DType::kBool;
  Values operands = {c.Operand("self", dtype)};
  if (name != "Not") operands.push_back(c.Operand("other", dtype));
  return Emit(is_bitwise ? "Bitwise" + name : name, operands);
}

Results Choose(C c) {
  const Value condition = c.Operand("condition", DType::kBool);
  if (c.Has("self")) return Where(condition, c.Promoted("self"), c.Promoted("other"));
  const Value places = Emit("NonZero", {condition});
  Values rows;
  for (int64_t axis = 0; axis < condition.rank(); ++axis) rows.push_back(Take(places, 0, axis));
  return rows;
}

Value IsNaN(Value x) { return Emit("IsNaN", {ToFloat(x)}); }
Value IsInfinite(Value x) { return Equal(Abs(ToFloat(x)), INFINITY); }

Value WithoutNaN(C c) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  const Value x = c.x();
  c.Ignore({"nan", "posinf", "neginf"});
  if (!IsFloat(x.dtype())) return x;
  const Value finite = Where(Equal(x, INFINITY), c.Promoted("posinf", kLargest),
                             Where(Equal(x, -INFINITY), c.Promoted("neginf", -kLargest), x));
  return Where(IsNaN(x), c.Promoted("nan", 0), finite);
}

Value TimesLog(Value x, Value y) { return x * Log(Where(And(Equal(x, 0), LessOrEqual(y, 0)), 1, y)); }

Value Logit(C c) {
  const double eps = c.Number("eps", -1);
  const Value p = eps < 0 ? c.PromotedX() : Clamp(c.PromotedX(), eps, 1 - eps);
  return Log(p / (1 - p));
}

Value LogOfAddedExponentials(C c) {
  const Value a = c.PromotedX();
  const Value b = c.Promoted("other");
  const Value greater = StopGradient(Max(a, b));
  const Value shift = Where(IsInfinite(greater), 0, greater);
  return shift + Log(Exp(a - shift) + Exp(b - shift));
}

Results MaxOrMin(C c) {
  const bool greatest = c.op().find("max") != std::string::npos;
  if (c.Has("other")) return Extreme(c, c.PromotedX(), c.Promoted("other"), greatest);
  const Value x = c.PromotedX();
  if (!c.Has("dim")) return Reduce(greatest ? "ReduceMax" : "ReduceMin", x, AxisRange(0, x.rank()));
  const Values found = FirstExtreme(x, c.Axis(), greatest);
  const Ints dropped = c.Flag("keepdim") ? Ints() : Ints{c.Axis()};
  return {Squeeze(found[0], dropped), Squeeze(found[1], dropped)};
}

}  // namespace

Operators ArithmeticOperators() {
  return {
      {"abs acos acosh asin asinh atan atanh cos cosh erf exp log neg reciprocal sign sin sinh sqrt tan tanh "
       "python.abs "
       "python.neg",
       SameName},
      {"add python.add", [](C c) { return c.PromotedX() + Scaled(c, "other"); }},
      {"sub python.sub", [](C c) { return c.PromotedX() - Scaled(c, "other"); }},
      {"rsub", [](C c) { return c.Promoted("other") - Scaled(c, "self"); }},
      {"mul python.mul", [](C c) { return c.PromotedX() * c.Promoted("other"); }},
      {"div true_divide python.truediv", Divide},
      {"floor_divide python.floordiv", FloorDivide},
      {"remainder python.mod", [](C c) { return Remainder(c.PromotedX(), c.Promoted("other")); }},
      {"fmod", [](C c) { return Rest(c.PromotedX(), c.Promoted("other")); }},
      {"floor ceil trunc round python.floor python.ceil python.trunc python.round", Rounded},
      {"pow python.pow", Power},
      {"square", [](C c) { return Square(c.PromotedX()); }},
      {"rsqrt", [](C c) { return 1 / Sqrt(c.PromotedX()); }},
      {"sgn", [](C c) { return Sign(c.PromotedX()); }},
      {"python._sym_sqrt python.sym_sqrt", [](C c) { return Sqrt(c.PromotedX()); }},
      {"python.sym_float python.sym_int python.pos", [](C c) { return c.x(); }},
      {"exp2", [](C c) { return Exp(c.PromotedX() * std::numbers::ln2); }},
      {"expm1", [](C c) { return ExpMinusOne(c.PromotedX()); }},
      {"log2", [](C c) { return Log(c.PromotedX()) / std::numbers::ln2; }},
      {"log10", [](C c) { return Log(c.PromotedX()) / std::numbers::ln10; }},
      {"log1p", [](C c) { return LogOnePlus(c.PromotedX()); }},
      {"logit", Logit},
      {"logaddexp", LogOfAddedExponentials},
      {"xlogy", [](C c) { return TimesLog(c.PromotedX(), c.Promoted("other")); }},
      {"erfc", [](C c) { return 1 - Emit("Erf", {c.PromotedX()}); }},
      {"atan2", [](C c) { return AngleOf(c.PromotedX(), c.Promoted("other")); }},
      {"erfinv", [](C c) { return InverseErf(c.PromotedX()); }},
      {"lgamma", [](C c) { return LogGamma(c.PromotedX()); }},
      {"addcmul",
       [](C c) { return c.PromotedX() + c.Promoted("value", 1) * c.Promoted("tensor1") * c.Promoted("tensor2"); }},
      {"addcdiv",
       [](C c) { return c.PromotedX() + c.Promoted("value", 1) * c.Promoted("tensor1") / c.Promoted("tensor2"); }},
      {"lerp", [](C c) { return c.PromotedX() + c.Promoted("weight") * (c.Promoted("end") - c.PromotedX()); }},
      {"max min maximum minimum python.sym_max python.sym_min", MaxOrMin},
      {"clamp clip clamp_min clamp_max", Clamped},
      {"eq ne lt le gt ge python.eq python.ne python.lt python.le python.gt python.ge", Compare},
      {"logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not __and__ __or__ "
       "__xor__ python.and_ python.or_ python.sym_not",
       Logic},
      {"where", Choose},
      {"masked_fill", [](C c) { return Where(c.Operand("mask", DType::kBool), c.Promoted("value"), c.PromotedX()); }},
      {"isnan", [](C c) { return IsNaN(c.x()); }},
      {"isinf", [](C c) { return IsInfinite(c.x()); }},
      {"isfinite", [](C c) { return Less(Abs(ToFloat(c.x())), INFINITY); }},
      {"nan_to_num", WithoutNaN},
  };
}

}  // namespace onnx_resume::torch::aten
