#include "onnx_ext/lower/small_integers.h"

#include <algorithm>

#include "base/bands.h"
#include "base/refusal.h"
#include "onnx_ext/graph/ops.h"
#include "onnx_ext/run/build_model.h"

namespace onnx_resume {
namespace {

constexpr double kFirstInexact = 0x1p24;
constexpr const char* kIntegerRemedy =
    " of 2^24 or more, which other runtimes round. Use smaller ids, or train with the default provider or a step that "
    "is not portable.";

bool IsWideInteger(DType dtype) { return !IsFloat(dtype) && dtype != DType::kUnknown && SizeOf(dtype) >= 4; }

bool IsArithmetic(const Node& node) {
  static const Strings operators = {"Add", "BitShift", "CumSum", "Div", "MatMul", "Mod", "Mul", "Pow", "Sub"};
  return std::ranges::count(operators, node.op) > 0 || node.op.starts_with("Reduce");
}

// Their results are no larger than a tensor's size.
bool GivesPlaces(const Node& node) {
  static const Strings operators = {"ArgMax", "ArgMin", "MaxPool", "NonZero", "Shape", "Size", "TopK"};
  return std::ranges::count(operators, node.op) > 0;
}

bool IsLarge(const Tensor& tensor) {
  return IsWideInteger(tensor.dtype()) && MagnitudeOf(tensor).largest > kFirstInexact;
}

bool IsLargeConstant(Value value) {
  const Tensor* known = value ? BuilderOf(value).ConstantOf(value) : nullptr;
  return known && known->shape().empty() && IsLarge(*known);
}

// In floats, where a product cannot wrap around to a small number.
Value ResultInFloats(GraphBuilder& builder, const BuiltNode& node) {
  if (node.op == "Cast") return ToFloat(node.in[0]);
  if (node.op == "Mul") return ToFloat(node.in[0]) * ToFloat(node.in[1]);
  if (node.op == "Pow") return Pow(Abs(ToFloat(node.in[0])), ToFloat(node.in[1]));
  if (node.op != "ReduceProd") return ToFloat(node.out[0]);
  Values inputs = node.in;
  inputs[0] = ToFloat(inputs[0]);
  return builder.Add({node.op, "", {}, {"product"}, node.attributes}, inputs)[0];
}

}  // namespace

void CheckIntegersAreSmall(TrainingStep& step) {
  if (!step.loss) return;
  GraphBuilder& builder = *step.builder;
  Value count;
  const auto watch = [&](Value floats) {
    const Value large =
        Emit("ReduceSum", {ToFloat(LessOrEqual(kFirstInexact, Abs(floats)))}, {{"keepdims", int64_t{0}}});
    builder.SetType(large, {DType::kFloat32, Shape{}});
    count = count ? count + large : large;
  };
  absl::flat_hash_set<int> from_batch;
  for (const Value array : step.data) {
    from_batch.insert(array.id());
    if (IsWideInteger(array.dtype())) watch(ToFloat(array));
  }
  for (const int index : builder.Ancestors({step.loss})) {
    const BuiltNode& node = builder.node(index);
    const auto is_from_batch = [&](Value input) { return input && from_batch.contains(input.id()); };
    if (GivesPlaces(node) || std::ranges::none_of(node.in, is_from_batch)) continue;
    for (const Value output : node.out) from_batch.insert(output.id());
    const bool grows = IsArithmetic(node) || (node.op == "Cast" && IsFloat(node.in[0].dtype()));
    if (grows && node.depth == 0 && IsWideInteger(node.out.at(0).dtype())) watch(ResultInFloats(builder, node));
  }
  if (!count) return;
  const Check check{"small_integers", absl::StrCat("the batch holds or leads to an integer", kIntegerRemedy)};
  step.builder->Reserve(*step.reserved_names.insert(kCheckPrefix + check.name).first);
  step.checks.emplace_back(check, Equal(count, 0));
}

Values WithSmallConstants(const Node& node, const Values& inputs) {
  if (const BuiltNode* since = node.Is("", "Cast") ? MadeBy(inputs.at(0), "Sub") : nullptr;
      since && IsFloat(DTypeFromOnnx(node.Int("to"))) && IsLargeConstant(since->in[1])) {
    const DType dtype = DTypeFromOnnx(node.Int("to"));
    return {Cast(since->in[0], dtype) - Cast(since->in[1], dtype)};
  }
  const bool compares = node.op == "Equal" || node.op.starts_with("Less") || node.op.starts_with("Greater");
  if (!compares || std::ranges::none_of(inputs, IsLargeConstant)) return {};
  Values nearer = inputs;
  for (Value& input : nearer) {
    GraphBuilder& builder = BuilderOf(input);
    if (IsLargeConstant(input))
      input = builder.Constant(std::copysign(kFirstInexact, builder.ConstantOf(input)->Item()), input.dtype());
  }
  return {Emit(node.op, nearer)};
}

void RefuseLargeConstants(const Graph& graph) {
  std::set<std::string> large;
  ForEachNode(graph, [&](const Node& node) {
    if (node.Is("", "Constant") && IsLarge(node.Get<Tensor>("value"))) large.insert(node.outputs.at(0));
    const auto is_large = [&](const std::string& name) { return large.contains(name); };
    if (IsArithmetic(node) && std::ranges::any_of(node.inputs, is_large))
      Refuse(Unsupported("the step's ", node.op, " computes with an integer", kIntegerRemedy));
  });
}

}  // namespace onnx_resume
