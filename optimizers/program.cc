#include "optimizers/program.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace onnx_resume {
namespace {

Shape Broadcast(Shape a, Shape b) {
  if (a.size() < b.size()) std::swap(a, b);
  const size_t lead = a.size() - b.size();
  for (size_t axis = 0; axis < b.size(); ++axis) {
    if (b[axis] != 1) a[lead + axis] = b[axis];
  }
  return a;
}

Shape ResultShape(Op op, std::span<const Value> inputs, const OpOptions& options) {
  const Shape first = inputs[0].shape();
  Shape shape;
  switch (op) {
    case Op::kReshape:
    case Op::kExpand: return options.ints;
    case Op::kMatMul: return {first[0], inputs[1].shape()[1]};
    case Op::kTranspose:
      for (const int64_t axis : options.ints) shape.push_back(first[axis]);
      return shape;
    case Op::kReduceSum:
      for (int64_t axis = 0; axis < std::ssize(first); ++axis) {
        const bool reduced = std::ranges::count(options.ints, axis) > 0;
        if (!reduced || options.keep_axes) shape.push_back(reduced ? 1 : first[axis]);
      }
      return shape;
    default:
      for (const Value input : inputs) shape = Broadcast(shape, input.shape());
      return shape;
  }
}

DType ResultType(Op op, std::span<const Value> inputs, const OpOptions& options) {
  if (op == Op::kLess || op == Op::kLessOrEqual || op == Op::kEqual) return DType::kBool;
  return op == Op::kCast ? options.dtype : inputs[op == Op::kWhere ? 1 : 0].dtype();
}

double Evaluate(Op op, double a, double b, double c) {
  switch (op) {
    case Op::kAdd: return a + b;
    case Op::kSub: return a - b;
    case Op::kMul: return a * b;
    case Op::kDiv: return a / b;
    case Op::kPow: return std::pow(a, b);
    case Op::kMax: return a >= b || std::isnan(a) ? a : b;
    case Op::kMin: return a <= b || std::isnan(a) ? a : b;
    case Op::kMod: return a - b * std::floor(a / b);
    case Op::kNeg: return -a;
    case Op::kAbs: return std::abs(a);
    case Op::kSign: return a == 0 || std::isnan(a) ? a : std::copysign(1.0, a);
    case Op::kSqrt: return std::sqrt(a);
    case Op::kExp: return std::exp(a);
    case Op::kLog: return std::log(a);
    case Op::kCos: return std::cos(a);
    case Op::kTanh: return std::tanh(a);
    case Op::kErf: return std::erf(a);
    case Op::kFloor: return std::floor(a);
    case Op::kCeil: return std::ceil(a);
    case Op::kLess: return a < b;
    case Op::kLessOrEqual: return a <= b;
    case Op::kEqual: return a == b;
    case Op::kAnd: return a != 0 && b != 0;
    case Op::kOr: return a != 0 || b != 0;
    case Op::kNot: return a == 0;
    case Op::kWhere: return a != 0 ? b : c;
    default: return a;
  }
}

}  // namespace

bool IsElementwise(Op op) { return op <= Op::kIdentity || op == Op::kReshape; }

double EvaluateScalar(Op op, DType dtype, double a, double b, double c) {
  const double exact = Evaluate(op, a, b, c);
  if (dtype == DType::kBool) return exact != 0;
  if (dtype == DType::kFloat64) return exact;
  return IsFloat(dtype) ? static_cast<float>(exact) : std::trunc(exact);
}

Value Program::Add(Instruction instruction) {
  instructions_.push_back(std::move(instruction));
  return {this, static_cast<int>(instructions_.size()) - 1};
}

Value Program::Input(DType dtype, Shape shape) {
  return Add({.source = Instruction::Source::kInput,
              .dtype = dtype,
              .shape = std::move(shape),
              .input_index = input_count_++});
}

Value Program::Constant(double value, DType dtype) {
  return Add({.source = Instruction::Source::kConstant,
              .dtype = dtype,
              .shape = {},
              .constant = EvaluateScalar(Op::kCast, dtype, value)});
}

Value Program::Hyperparameter(const std::string& /*name*/, double value) {
  const Value rounded = Constant(value, DType::kFloat32);
  instructions_.back().precise = value;
  return rounded;
}

Value Program::Lookup(const std::vector<double>& table, Value index) {
  if (const std::optional<double> known = ConstantOf(index))
    return Constant(table.at(static_cast<size_t>(*known)), DType::kFloat32);
  Value found = Constant(table.at(0), DType::kFloat32);
  for (size_t i = 1; i < table.size(); ++i) found = Where(Equal(index, static_cast<double>(i)), table[i], found);
  return found;
}

std::optional<double> Program::ConstantOf(Value value) const {
  const Instruction& instruction = instructions_[value.id()];
  return instruction.source == Instruction::Source::kConstant ? std::optional(instruction.constant) : std::nullopt;
}

Value Program::Apply(Op op, std::span<const Value> inputs, const OpOptions& options) {
  if (const std::optional<double> precise = instructions_[inputs[0].id()].precise; precise && op == Op::kCast) {
    return Constant(*precise, options.dtype);
  }
  Instruction result{.source = Instruction::Source::kOperation,
                     .dtype = ResultType(op, inputs, options),
                     .shape = ResultShape(op, inputs, options),
                     .op = op,
                     .ints = options.ints};
  std::array<double, 3> constants{};
  bool foldable = IsElementwise(op);
  for (Value input : inputs) {
    const int64_t count = ElementCount(input.shape());
    if (IsElementwise(op) && count != 1 && count != ElementCount(result.shape)) {
      input = Apply(Op::kExpand, {&input, 1}, {.ints = result.shape});
    }
    const std::optional<double> constant = ConstantOf(input);
    foldable = foldable && constant;
    constants[result.inputs.size()] = constant.value_or(0);
    result.inputs.push_back(input.id());
  }
  if (foldable) {
    result.source = Instruction::Source::kConstant;
    result.constant = EvaluateScalar(op, result.dtype, constants[0], constants[1], constants[2]);
    result.inputs.clear();
  }
  return Add(std::move(result));
}

}  // namespace onnx_resume
