// The algebra that writes a schedule's formula, in the terms of formula.h.
#pragma once

#include <absl/functional/function_ref.h>

#include <map>

#include "optimizers/algebra.h"
#include "optimizers/run.h"

namespace onnx_resume {

// All values are scalars. Each keeps to its type: float32 rounds, and integers truncate.
class FormulaRecorder final : public Algebra {
 public:
  // As float64.
  Value Count();
  // Known if the value does not depend on the count.
  std::optional<double> ConstantOf(Value value) const { return terms_[value.id()].constant; }
  // The schedule that multiplies by `factor`.
  Spec AsSchedule(Value factor) const;
  // With `peak` as its base, so that another learning rate scales the whole curve.
  Scheduled AsScheduled(Value rate, double peak);

  Value Constant(double value, DType dtype) override;
  Value Hyperparameter(const std::string& name, double value) override;
  Value Apply(Op op, std::span<const Value> inputs, const OpOptions& options) override;
  Value Lookup(const std::vector<double>& table, Value index) override;
  DType DTypeOf(Value value) const override { return terms_[value.id()].dtype; }
  Shape ShapeOf(Value /*value*/) const override { return {}; }

 private:
  struct Term {
    std::string operation;
    DType dtype;
    std::vector<int> operands = {};
    std::optional<double> constant = {};
  };

  Value Add(Term term);

  std::vector<Term> terms_;
  std::map<std::tuple<std::string, DType, std::vector<int>>, int> known_;
};

// `rate` gets the count as float64.
Scheduled ScheduledBy(double peak, absl::FunctionRef<Value(Value count)> rate);

}  // namespace onnx_resume
