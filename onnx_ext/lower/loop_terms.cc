#include "onnx_ext/lower/loop_terms.h"

#include <algorithm>

#include "onnx_ext/graph/ops.h"

namespace onnx_resume {
namespace {

using Operations = std::vector<LoopTerm::Operation>;

bool IsLoopValue(Value value) {
  return value && BuilderOf(value).TypeOf(value).shape && value.rank() < 63 &&
         (value.dtype() == DType::kFloat32 || value.dtype() == DType::kBool);
}

Operations Powered(Value base, Value exponent) {
  const Tensor* known = BuilderOf(base).ConstantOf(exponent);
  const double power = known && known->shape().empty() ? known->Item() : 0;
  if (power == 2) return {{Op::kMul, {base, base}}};
  if (power == 3) return {{Op::kMul, {base, base}}, {Op::kMul, {{}, base}}};
  return {};
}

// Bools are the floats 0 and 1.
Operations OperationsOf(const BuiltNode& node) {
  GraphBuilder& builder = BuilderOf(node.out[0]);
  const Values& in = node.in;
  if (node.op == "Clip" && std::ranges::all_of(in, [](Value input) { return !input || IsLoopValue(input); })) {
    Operations clipped = {{Op::kIdentity, {in[0]}}};
    for (size_t i = 1; i < in.size(); ++i) {
      if (in[i]) clipped.push_back({i == 1 ? Op::kMax : Op::kMin, {{}, in[i]}});
    }
    return clipped;
  }
  if (!std::ranges::all_of(in, IsLoopValue)) return {};
  if (node.op == "Relu") return {{Op::kMax, {in[0], builder.Constant(0, DType::kFloat32)}}};
  if (node.op == "Reciprocal") return {{Op::kDiv, {builder.Constant(1, DType::kFloat32), in[0]}}};
  if (node.op == "Sigmoid") {
    const Value one = builder.Constant(1, DType::kFloat32);
    return {{Op::kNeg, in}, {Op::kExp, {Value()}}, {Op::kAdd, {{}, one}}, {Op::kDiv, {one, {}}}};
  }
  if (node.op == "Not") return {{Op::kSub, {builder.Constant(1, DType::kFloat32), in[0]}}};
  if (node.op == "And") return {{Op::kMul, in}};
  if (node.op == "Or") return {{Op::kMax, in}};
  if (node.op == "Greater") return {{Op::kLess, {in[1], in[0]}}};
  if (node.op == "GreaterOrEqual") return {{Op::kLessOrEqual, {in[1], in[0]}}};
  if (node.op == "Pow") return Powered(in[0], in[1]);
  if (node.op == "Cast") return in[0].dtype() == DType::kBool ? Operations{{Op::kIdentity, in}} : Operations();
  if ((node.op == "Max" || node.op == "Min") && in.size() != 2) return {};
  for (const Op op : {Op::kAdd, Op::kSub, Op::kMul, Op::kDiv, Op::kMax, Op::kMin, Op::kNeg, Op::kAbs, Op::kSqrt,
                      Op::kExp, Op::kTanh, Op::kErf, Op::kFloor, Op::kLess, Op::kLessOrEqual, Op::kEqual, Op::kWhere}) {
    if (node.op == NameOf(op)) return {{op, in}};
  }
  return {};
}

std::optional<LoopTerm> SumOf(const BuiltNode& node) {
  const Value x = node.in[0];
  Ints axes = node.Get<Ints>("axes");
  if (node.in.size() > 1 && node.in[1]) {
    const Tensor* known = BuilderOf(x).ConstantOf(node.in[1]);
    if (!known) return std::nullopt;
    axes = known->ToInts();
  }
  if (axes.empty() && node.Int("noop_with_empty_axes") == 0) axes = AxisRange(0, x.rank());
  if (axes.empty()) return std::nullopt;
  LoopTerm term{.shape = x.shape(), .operands = {x}};
  term.sum = {.value = -1, .keeps_axes = node.Int("keepdims", 1) != 0, .is_mean = node.op == "ReduceMean"};
  for (const int64_t axis : axes) term.sum.summed_axes |= int64_t{1} << Axis(axis, x.rank());
  return term;
}

}  // namespace

std::optional<LoopTerm> LoopTermOf(const BuiltNode& node) {
  if (!node.domain.empty() || node.out.size() != 1 || node.in.empty() || !IsLoopValue(node.in[0]) ||
      !IsLoopValue(node.out[0]))
    return std::nullopt;
  if (node.op == "ReduceSum" || node.op == "ReduceMean") return SumOf(node);
  LoopTerm term{.shape = node.out[0].shape(), .operands = {}};
  if (node.op == "Expand") term.extents = node.in.at(1);
  term.operations = term.extents ? Operations{{Op::kIdentity, {node.in[0]}}} : OperationsOf(node);
  for (const LoopTerm::Operation& operation : term.operations)
    std::ranges::copy_if(operation.operands, std::back_inserter(term.operands), [](Value each) { return !!each; });
  if (term.operations.empty() || term.shape.empty()) return std::nullopt;
  return term;
}

}  // namespace onnx_resume
