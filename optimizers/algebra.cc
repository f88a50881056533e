#include "optimizers/algebra.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace onnx_resume {
namespace {

constexpr auto kOpNames = std::to_array<std::string_view>({
    "Add",  "Sub", "Mul", "Div",   "Pow",  "Max",      "Min",       "Mod",    "Neg",       "Abs",         "Sign",
    "Sqrt", "Exp", "Log", "Cos",   "Tanh", "Erf",      "Floor",     "Ceil",   "Less",      "LessOrEqual", "Equal",
    "And",  "Or",  "Not", "Where", "Cast", "Identity", "ReduceSum", "MatMul", "Transpose", "Reshape",     "Expand",
});
static_assert(kOpNames.size() == static_cast<size_t>(Op::kExpand) + 1);

Value Resolve(const Operand& operand, Algebra& algebra, DType dtype) {
  return operand.value ? operand.value : algebra.Constant(operand.number, dtype);
}

Value Binary(Op op, const Operand& a, const Operand& b) {
  const Value typed = a.value ? a.value : b.value;
  Algebra& algebra = typed.algebra();
  return algebra.Apply(op, std::array{Resolve(a, algebra, typed.dtype()), Resolve(b, algebra, typed.dtype())}, {});
}

Value Unary(Op op, Value x, const OpOptions& options = {}) { return x.algebra().Apply(op, {&x, 1}, options); }

}  // namespace

std::string_view NameOf(Op op) { return kOpNames[static_cast<size_t>(op)]; }

std::optional<Op> OpNamed(std::string_view name) {
  const auto* found = std::ranges::find(kOpNames, name);
  if (found == kOpNames.end()) return std::nullopt;
  return static_cast<Op>(found - kOpNames.begin());
}

DType Value::dtype() const { return algebra_->DTypeOf(*this); }
Shape Value::shape() const { return algebra_->ShapeOf(*this); }

Value operator+(Operand a, Operand b) { return Binary(Op::kAdd, a, b); }
Value operator-(Operand a, Operand b) { return Binary(Op::kSub, a, b); }
Value operator*(Operand a, Operand b) { return Binary(Op::kMul, a, b); }
Value operator/(Operand a, Operand b) { return Binary(Op::kDiv, a, b); }
Value operator-(Value x) { return Unary(Op::kNeg, x); }
Value Pow(Operand base, Operand exponent) { return Binary(Op::kPow, base, exponent); }
Value Max(Operand a, Operand b) { return Binary(Op::kMax, a, b); }
Value Min(Operand a, Operand b) { return Binary(Op::kMin, a, b); }
Value Mod(Operand a, Operand b) { return Binary(Op::kMod, a, b); }

Value Abs(Value x) { return Unary(Op::kAbs, x); }
Value Sign(Value x) { return Unary(Op::kSign, x); }
Value Sqrt(Value x) { return Unary(Op::kSqrt, x); }
Value Exp(Value x) { return Unary(Op::kExp, x); }
Value Log(Value x) { return Unary(Op::kLog, x); }
Value Cos(Value x) { return Unary(Op::kCos, x); }
Value Floor(Value x) { return Unary(Op::kFloor, x); }
Value Ceil(Value x) { return Unary(Op::kCeil, x); }

Value Less(Operand a, Operand b) { return Binary(Op::kLess, a, b); }
Value LessOrEqual(Operand a, Operand b) { return Binary(Op::kLessOrEqual, a, b); }
Value Equal(Operand a, Operand b) { return Binary(Op::kEqual, a, b); }
Value And(Value a, Value b) { return Binary(Op::kAnd, a, b); }
Value Or(Value a, Value b) { return Binary(Op::kOr, a, b); }
Value Not(Value x) { return Unary(Op::kNot, x); }

Value Select(Value condition, Value then, Value otherwise) {
  const DType own = otherwise.dtype();
  const DType wide = IsFloat(own) ? (own == DType::kFloat64 ? own : DType::kFloat32) : DType::kInt64;
  return Cast(Where(condition, Cast(then, wide), Cast(otherwise, wide)), own);
}

Value Where(Value condition, Operand then, Operand otherwise) {
  const Value typed = then.value ? then.value : otherwise.value;
  const DType dtype = typed ? typed.dtype() : DType::kFloat32;
  Algebra& algebra = condition.algebra();
  return algebra.Apply(Op::kWhere,
                       std::array{condition, Resolve(then, algebra, dtype), Resolve(otherwise, algebra, dtype)}, {});
}

Value Cast(Value x, DType dtype) { return x.dtype() == dtype ? x : Unary(Op::kCast, x, {.dtype = dtype}); }

Value Sum(Value x) {
  Ints axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  return Sum(x, axes);
}

Value Sum(Value x, Ints axes, bool keep_axes) {
  if (axes.empty()) return x;
  for (int64_t& axis : axes) axis += axis < 0 ? x.rank() : 0;
  return Unary(Op::kReduceSum, x, {.ints = std::move(axes), .keep_axes = keep_axes});
}

Value MatMul(Value a, Value b) { return Binary(Op::kMatMul, a, b); }

Value Transpose(Value x, Ints permutation) {
  return std::ranges::is_sorted(permutation) ? x : Unary(Op::kTranspose, x, {.ints = std::move(permutation)});
}

Value Reshape(Value x, const Shape& shape) { return x.shape() == shape ? x : Unary(Op::kReshape, x, {.ints = shape}); }

}  // namespace onnx_resume
