#include "optimizers/formula_recorder.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <array>

#include "base/refusal.h"
#include "optimizers/program.h"

namespace onnx_resume {

Value FormulaRecorder::Add(Term term) {
  const auto [entry, is_new] =
      known_.try_emplace({term.operation, term.dtype, term.operands}, static_cast<int>(terms_.size()));
  if (is_new) terms_.push_back(std::move(term));
  return {this, entry->second};
}

Value FormulaRecorder::Count() { return Add({"count", DType::kFloat64}); }

Value FormulaRecorder::Constant(double value, DType dtype) {
  value = EvaluateScalar(Op::kCast, dtype, value);
  return Add({absl::StrFormat("number %.17g", value), dtype, {}, value});
}

Value FormulaRecorder::Hyperparameter(const std::string& /*name*/, double value) {
  return Constant(value, DType::kFloat32);
}

Value FormulaRecorder::Lookup(const std::vector<double>& /*table*/, Value /*index*/) {
  Refuse(Unsupported("a schedule's formula cannot hold a table."));
}

Value FormulaRecorder::Apply(Op op, std::span<const Value> inputs, const OpOptions& options) {
  static const std::map<Op, std::string> names = {
      {Op::kAdd, "add"},     {Op::kSub, "sub"},     {Op::kMul, "mul"},        {Op::kDiv, "div"},  {Op::kPow, "pow"},
      {Op::kMax, "maximum"}, {Op::kMin, "minimum"}, {Op::kMod, "remainder"},  {Op::kNeg, "neg"},  {Op::kAbs, "abs"},
      {Op::kSqrt, "sqrt"},   {Op::kExp, "exp"},     {Op::kLog, "log"},        {Op::kCos, "cos"},  {Op::kFloor, "floor"},
      {Op::kCeil, "ceil"},   {Op::kLess, "lt"},     {Op::kLessOrEqual, "le"}, {Op::kEqual, "eq"}, {Op::kAnd, "mul"},
      {Op::kOr, "maximum"},  {Op::kWhere, "where"}, {Op::kCast, "copy"}};
  if (op == Op::kNot) return Equal(inputs[0], 0);
  if (op == Op::kCast && options.dtype == DType::kBool) return Not(Equal(inputs[0], 0));
  if (!names.contains(op)) Refuse(Unsupported("a schedule's formula cannot hold ", NameOf(op), "."));
  if (const auto holds = op == Op::kWhere ? ConstantOf(inputs[0]) : std::nullopt) return inputs[*holds != 0 ? 1 : 2];
  if (op == Op::kDiv && ConstantOf(inputs[0]) == 0.0) return inputs[0];

  const bool compares = op == Op::kLess || op == Op::kLessOrEqual || op == Op::kEqual;
  const DType dtype = compares ? DType::kBool : op == Op::kCast ? options.dtype : inputs.back().dtype();
  Term term{names.at(op), dtype};
  std::array<double, 3> numbers{};
  bool is_constant = true;
  for (size_t i = 0; i < inputs.size(); ++i) {
    term.operands.push_back(inputs[i].id());
    is_constant &= ConstantOf(inputs[i]).has_value();
    numbers.at(i) = ConstantOf(inputs[i]).value_or(0);
  }
  if (is_constant) return Constant(EvaluateScalar(op, dtype, numbers[0], numbers[1], numbers[2]), dtype);
  const Value exact = Add(std::move(term));
  if (dtype == DType::kFloat32 && op != Op::kWhere) return Add({"float", dtype, {exact.id()}});
  return !IsFloat(dtype) && (op == Op::kDiv || op == Op::kCast) ? Add({"trunc", dtype, {exact.id()}}) : exact;
}

Spec FormulaRecorder::AsSchedule(Value factor) const {
  std::vector<bool> is_needed(factor.id() + 1);
  is_needed.back() = true;
  for (int id = factor.id(); id >= 0; --id) {
    for (const int operand : terms_[id].operands) is_needed[operand] = is_needed[operand] || is_needed[id];
  }
  std::vector<size_t> position(is_needed.size());
  std::vector<std::string> texts;
  for (size_t id = 0; id < is_needed.size(); ++id) {
    if (!is_needed[id]) continue;
    position[id] = texts.size();
    std::string& text = texts.emplace_back(terms_[id].operation);
    for (const int operand : terms_[id].operands) absl::StrAppend(&text, " ", position[operand]);
  }
  return {"formula", {{"terms", absl::StrJoin(texts, ";")}}};
}

Scheduled FormulaRecorder::AsScheduled(Value rate, double peak) {
  if (const std::optional<double> constant = ConstantOf(rate)) return {*constant};
  const double base = peak > 0 ? peak : 1;
  return {base, {AsSchedule(ToDouble(rate) / base)}};
}

Scheduled ScheduledBy(double peak, absl::FunctionRef<Value(Value)> rate) {
  FormulaRecorder formula;
  return formula.AsScheduled(rate(formula.Count()), peak);
}

}  // namespace onnx_resume
