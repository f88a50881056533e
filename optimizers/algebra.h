// The small algebra in which every rule, schedule and step is written once.
// A Program records the formulas for the Eigen kernel; a GraphBuilder turns them into ONNX nodes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/tensor.h"

namespace onnx_resume {

// Each has the meaning of the ONNX operator of the same name.
enum class Op : uint8_t {
  kAdd,
  kSub,
  kMul,
  kDiv,
  kPow,
  kMax,
  kMin,
  kMod,
  kNeg,
  kAbs,
  kSign,
  kSqrt,
  kExp,
  kLog,
  kCos,
  kTanh,
  kErf,
  kFloor,
  kCeil,
  kLess,
  kLessOrEqual,
  kEqual,
  kAnd,
  kOr,
  kNot,
  kWhere,
  kCast,
  kIdentity,
  kReduceSum,
  kMatMul,
  kTranspose,
  kReshape,
  kExpand,
};

std::string_view NameOf(Op op);
std::optional<Op> OpNamed(std::string_view name);

struct OpOptions {
  Ints ints = {};  // Axes, a permutation or a shape.
  bool keep_axes = false;
  DType dtype = DType::kUnknown;
};

class Algebra;

// A handle on a tensor of an algebra. A default one stands for an absent value.
class Value {
 public:
  Value() = default;
  Value(Algebra* algebra, int id) : algebra_(algebra), id_(id) {}

  explicit operator bool() const { return algebra_ != nullptr; }
  Algebra& algebra() const { return *algebra_; }
  int id() const { return id_; }
  bool Is(const Value& other) const { return algebra_ == other.algebra_ && id_ == other.id_; }

  DType dtype() const;
  Shape shape() const;
  int64_t rank() const { return std::ssize(shape()); }

 private:
  Algebra* algebra_ = nullptr;
  int id_ = -1;
};

class Algebra {
 public:
  virtual ~Algebra() = default;

  virtual Value Constant(double value, DType dtype) = 0;
  // A float32 scalar that keeps its name where the algebra has names.
  virtual Value Hyperparameter(const std::string& name, double value) = 0;
  virtual Value Apply(Op op, std::span<const Value> inputs, const OpOptions& options) = 0;

  // The float32 scalar at an int64 index, which must be in range.
  virtual Value Lookup(const std::vector<double>& table, Value index) = 0;
  virtual DType DTypeOf(Value value) const = 0;
  virtual Shape ShapeOf(Value value) const = 0;
};

// A value, or a number that takes the type of the value beside it.
struct Operand {
  Operand(Value tensor) : value(tensor) {}        // NOLINT(google-explicit-constructor)
  Operand(double constant) : number(constant) {}  // NOLINT(google-explicit-constructor)

  Value value;
  double number = 0;
};

Value operator+(Operand a, Operand b);
Value operator-(Operand a, Operand b);
Value operator*(Operand a, Operand b);
Value operator/(Operand a, Operand b);
Value operator-(Value x);
Value Pow(Operand base, Operand exponent);
// At a tie the gradient goes to `a`.
Value Max(Operand a, Operand b);
Value Min(Operand a, Operand b);
Value Mod(Operand a, Operand b);

Value Abs(Value x);
Value Sign(Value x);
Value Sqrt(Value x);
Value Exp(Value x);
Value Log(Value x);
Value Cos(Value x);
Value Floor(Value x);
Value Ceil(Value x);
inline Value Square(Value x) { return x * x; }
inline Value Clamp(Value x, Operand low, Operand high) { return Max(Min(x, high), low); }

Value Less(Operand a, Operand b);
Value LessOrEqual(Operand a, Operand b);
Value Equal(Operand a, Operand b);
inline Value Greater(Operand a, Operand b) { return Less(b, a); }
Value And(Value a, Value b);
Value Or(Value a, Value b);
Value Not(Value x);
// Two numbers make float32.
Value Where(Value condition, Operand then, Operand otherwise);
// Where, for tensors of any type. Runtimes have that operator for few.
Value Select(Value condition, Value then, Value otherwise);
Value Cast(Value x, DType dtype);
inline Value ToFloat(Value x) { return Cast(x, DType::kFloat32); }
// For scalars only. A hyperparameter gets back the digits that float32 lacks.
inline Value ToDouble(Value x) { return Cast(x, DType::kFloat64); }

Value Sum(Value x);
Value Sum(Value x, Ints axes, bool keep_axes = false);
inline Value Norm(Value x) { return Sqrt(Sum(Square(x))); }
Value MatMul(Value a, Value b);
Value Transpose(Value x, Ints permutation);
Value Reshape(Value x, const Shape& shape);

}  // namespace onnx_resume
