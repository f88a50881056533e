#pragma once

#include <optional>
#include <vector>

#include "optimizers/algebra.h"

namespace onnx_resume {

// The algebra that records formulas on static shapes, for a Kernel to run.
// A tensor of one element may have any type; larger ones are float32, or bool between operations.
class Program final : public Algebra {
 public:
  struct Instruction {
    enum class Source : uint8_t { kInput, kConstant, kOperation };

    Source source;
    DType dtype;
    Shape shape;
    Op op = Op::kIdentity;
    std::vector<int> inputs = {};
    Ints ints = {};
    double constant = 0;
    std::optional<double> precise = {};  // A hyperparameter before it was rounded.
    int input_index = -1;

    bool is_scalar() const { return ElementCount(shape) == 1; }
  };

  // Inputs are numbered in the order in which they are made.
  Value Input(DType dtype, Shape shape);

  Value Constant(double value, DType dtype) override;
  Value Hyperparameter(const std::string& name, double value) override;
  Value Apply(Op op, std::span<const Value> inputs, const OpOptions& options) override;
  Value Lookup(const std::vector<double>& table, Value index) override;
  DType DTypeOf(Value value) const override { return instructions_[value.id()].dtype; }
  Shape ShapeOf(Value value) const override { return instructions_[value.id()].shape; }

  // Known for a scalar that was computed from constants alone.
  std::optional<double> ConstantOf(Value value) const;
  const std::vector<Instruction>& instructions() const { return instructions_; }

 private:
  Value Add(Instruction instruction);

  std::vector<Instruction> instructions_;
  int input_count_ = 0;
};

// Whether each element of the result depends only on the same element of the inputs.
bool IsElementwise(Op op);

// An elementwise operation on single numbers, rounded to `dtype`.
double EvaluateScalar(Op op, DType dtype, double a, double b = 0, double c = 0);

}  // namespace onnx_resume
