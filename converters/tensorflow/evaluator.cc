#include "converters/tensorflow/evaluator.h"

#include <algorithm>

#include "base/registry.h"
#include "optimizers/formula_recorder.h"

namespace onnx_resume::tf1 {
namespace {

using X = const Values&;

struct ArithmeticEntry {
  std::string_view name;
  size_t arity;
  Value (*apply)(X x);
};

Value FloorOfQuotient(X x) { return IsFloat(x[0].dtype()) ? Floor(x[0] / x[1]) : (x[0] - Mod(x[0], x[1])) / x[1]; }

// The first Select takes a vector of conditions along the first axis.
Value SelectRows(X x) {
  const bool by_rows = x[0].rank() == 1 && x[1].rank() > 1;
  return Select(by_rows ? Unsqueeze(x[0], AxisRange(1, x[1].rank())) : x[0], x[1], x[2]);
}

const std::vector<ArithmeticEntry>& ArithmeticEntries() {
  static const std::vector<ArithmeticEntry> entries = {
      {"Abs", 1, [](X x) { return Abs(x[0]); }},
      {"Add", 2, [](X x) { return x[0] + x[1]; }},
      {"AddV2", 2, [](X x) { return x[0] + x[1]; }},
      {"Assign", 2, [](X x) { return x[1]; }},
      {"AssignAdd", 2, [](X x) { return x[0] + x[1]; }},
      {"AssignAddVariableOp", 2, [](X x) { return x[0] + x[1]; }},
      {"AssignSub", 2, [](X x) { return x[0] - x[1]; }},
      {"AssignSubVariableOp", 2, [](X x) { return x[0] - x[1]; }},
      {"AssignVariableOp", 2, [](X x) { return x[1]; }},
      {"Ceil", 1, [](X x) { return Ceil(x[0]); }},
      {"ClipByValue", 3, [](X x) { return Clamp(x[0], x[1], x[2]); }},
      {"Cos", 1, [](X x) { return Cos(x[0]); }},
      {"Div", 2, [](X x) { return x[0] / x[1]; }},
      {"DivNoNan", 2, [](X x) { return Where(Equal(x[1], 0), 0, x[0] / Where(Equal(x[1], 0), 1, x[1])); }},
      {"Equal", 2, [](X x) { return Equal(x[0], x[1]); }},
      {"Exp", 1, [](X x) { return Exp(x[0]); }},
      {"Floor", 1, [](X x) { return Floor(x[0]); }},
      {"FloorDiv", 2, FloorOfQuotient},
      {"FloorMod", 2, [](X x) { return x[0] - FloorOfQuotient(x) * x[1]; }},
      {"Greater", 2, [](X x) { return Less(x[1], x[0]); }},
      {"GreaterEqual", 2, [](X x) { return LessOrEqual(x[1], x[0]); }},
      {"IsFinite", 1, [](X x) { return Less(Abs(x[0]), INFINITY); }},
      {"Less", 2, [](X x) { return Less(x[0], x[1]); }},
      {"LessEqual", 2, [](X x) { return LessOrEqual(x[0], x[1]); }},
      {"Log", 1, [](X x) { return Log(x[0]); }},
      {"Log1p", 1, [](X x) { return Log(x[0] + 1); }},
      {"LogicalAnd", 2, [](X x) { return And(x[0], x[1]); }},
      {"LogicalNot", 1, [](X x) { return Not(x[0]); }},
      {"LogicalOr", 2, [](X x) { return Or(x[0], x[1]); }},
      {"Maximum", 2, [](X x) { return Max(x[0], x[1]); }},
      {"Minimum", 2, [](X x) { return Min(x[0], x[1]); }},
      {"Mul", 2, [](X x) { return x[0] * x[1]; }},
      {"Neg", 1, [](X x) { return -x[0]; }},
      {"NotEqual", 2, [](X x) { return Not(Equal(x[0], x[1])); }},
      {"Pow", 2, [](X x) { return Pow(x[0], x[1]); }},
      {"RealDiv", 2, [](X x) { return x[0] / x[1]; }},
      {"Reciprocal", 1, [](X x) { return 1 / x[0]; }},
      {"Rsqrt", 1, [](X x) { return 1 / Sqrt(x[0]); }},
      {"Select", 3, SelectRows},
      {"SelectV2", 3, [](X x) { return Select(x[0], x[1], x[2]); }},
      {"Sqrt", 1, [](X x) { return Sqrt(x[0]); }},
      {"Square", 1, [](X x) { return Square(x[0]); }},
      {"SquaredDifference", 2, [](X x) { return Square(x[0] - x[1]); }},
      {"Sub", 2, [](X x) { return x[0] - x[1]; }},
  };
  return entries;
}

Value Both(Value a, Value b) { return a && b ? And(a, b) : a ? a : b; }

}  // namespace

Strings ArithmeticOperators() {
  Strings names = {"Cast", "Const", "Identity", "If", "Merge", "Switch"};
  for (const ArithmeticEntry& entry : ArithmeticEntries()) names.emplace_back(entry.name);
  return names;
}

DType Evaluator::Widened(DType dtype) const {
  if (dtype == DType::kUnknown) Refuse(Unsupported("it computes with text or other values that are not numeric."));
  if (dtype == DType::kBool || (dtype == DType::kFloat64 && keeps_float64_)) return dtype;
  return IsFloat(dtype) ? DType::kFloat32 : DType::kInt64;
}

Flow Evaluator::Scalar(double number, DType dtype) {
  Flow flow{algebra_.Constant(number, Widened(dtype)), number};
  if (Widened(dtype) == DType::kInt64 && std::abs(number) < 0x1p53) flow.extents = Dims{static_cast<int64_t>(number)};
  return flow;
}

std::optional<Flow> Evaluator::Arithmetic(const TfNode& node, const Flows& inputs) {
  const ArithmeticEntry* entry = FindEntry(ArithmeticEntries(), node.op);
  if (!entry && node.op != "Cast") return std::nullopt;
  node.Input(entry ? entry->arity - 1 : 0);
  const auto apply = [&](const Values& x) {
    return entry ? entry->apply(x) : Cast(x[0], Widened(node.TypeIn("DstT")));
  };
  // Constants are worked out at once, since they may choose a branch or give a shape.
  FormulaRecorder numbers;
  const bool is_constant = std::ranges::all_of(inputs, [](const Flow& each) { return each.number.has_value(); });
  Values operands;
  for (const Flow& input : inputs)
    operands.push_back(is_constant ? numbers.Constant(input.number.value_or(0), input.value.dtype()) : input.value);
  const Value result = apply(operands);
  return is_constant ? Scalar(numbers.ConstantOf(result).value_or(NAN), result.dtype()) : Flow{result};
}

Flow Evaluator::Known(Port port) const {
  const auto found = known_.find(port.node);
  if (found == known_.end()) Refuse(Unsupported("it has a loop, as a recurrent layer does."));
  if (found->second.empty()) return {};
  if (std::cmp_greater_equal(port.output, found->second.size()))
    Refuse(Unsupported("it reads output ", port.output, " of ", graph_[port].op, ", which is not supported."));
  return found->second[port.output];
}

Flows Evaluator::Merge(const TfNode& node) const {
  Flow merged;
  for (const Port port : node.in) {
    const Flow flow = Known(port);
    if (!flow.value) continue;
    if (!merged.value) {
      merged = flow;
    } else if (flow.taken && merged.taken && flow.value.rank() == 0 && merged.value.rank() == 0) {
      merged = {.value = Select(flow.taken, flow.value, merged.value), .taken = Or(flow.taken, merged.taken)};
    } else {
      Refuse(Unsupported("it branches on the data."));
    }
  }
  return merged.value ? Flows{merged} : Flows();
}

Flows Evaluator::Evaluate(const TfNode& node) {
  if (node.op == "Merge") return Merge(node);
  Flows inputs;
  std::ranges::transform(node.in, std::back_inserter(inputs), [&](Port port) { return Known(port); });
  Flows conditions = inputs;
  for (const int earlier : node.after) {
    if (graph_.ChoosesBranch(earlier)) conditions.push_back(Known({earlier}));
  }
  Value taken;
  for (const Flow& condition : conditions) {
    if (!condition.value) return {};
    if (!condition.taken.Is(taken)) taken = Both(taken, condition.taken);
  }
  if (node.attributes.contains("_gradient_op_type")) Refuse(Unsupported("its gradient is overridden by code."));

  Flows outputs = translate_(*this, node, inputs);
  if (outputs.empty() && node.IsAny({"Switch", "RefSwitch"})) {
    node.Input(1);
    outputs = {inputs[0], inputs[0]};
    if (const std::optional<double> holds = inputs[1].number) outputs[*holds != 0 ? 0 : 1] = {};
    const Value condition = inputs[1].number ? Value() : Cast(inputs[1].value, DType::kBool);
    outputs[0].taken = Both(taken, condition ? Not(condition) : Value());
    outputs[1].taken = Both(taken, condition);
    return outputs;
  }
  if (outputs.empty() && !inputs.empty() && node.IsAny({"Identity", "ReadVariableOp", "CheckNumerics", "EnsureShape"}))
    outputs = {inputs[0]};
  if (const auto constant = node.Get<Tensor>("value");
      outputs.empty() && node.op == "Const" && constant.shape().empty())
    outputs = {Scalar(constant.dtype() == DType::kUnknown ? 0 : constant.Item(), constant.dtype())};
  if (const auto result = outputs.empty() ? Arithmetic(node, inputs) : std::nullopt) outputs = {*result};
  if (outputs.empty()) Refuse(Unsupported("this operator is not supported."));
  for (Flow& output : outputs) output.taken = taken;
  return outputs;
}

Flow Evaluator::operator()(Port port) {
  for (const int index : known_.contains(port.node) ? std::vector<int>() : graph_.Ancestors({port.node})) {
    const TfNode& node = graph_[index];
    if (!known_.contains(index))
      known_[index] = At(absl::StrCat("the node ", node.name, " (", node.op, ")"), [&] { return Evaluate(node); });
  }
  return Known(port);
}

}  // namespace onnx_resume::tf1
