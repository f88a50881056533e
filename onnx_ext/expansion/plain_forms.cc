#include "onnx_ext/expansion/plain_forms.h"

#include <algorithm>
#include <numeric>

#include "onnx_ext/graph/ops.h"

namespace onnx_resume {
namespace {

Value PlainReduction(const Node& node, const Values& inputs) {
  const Value x = inputs[0];
  const bool has_axes_input = inputs.size() > 1 && inputs[1];
  const Tensor* given = has_axes_input ? BuilderOf(x).ConstantOf(inputs[1]) : nullptr;
  if (!BuilderOf(x).TypeOf(x).shape || (has_axes_input && !given)) return {};
  Ints axes = given ? given->ToInts() : node.Get<Ints>("axes");
  if (axes.empty() && node.Int("noop_with_empty_axes") == 0) axes = AxisRange(0, x.rank());
  const auto reduce = [&](const std::string& op, Value each) {
    return Reduce(op, each, axes, node.Int("keepdims", 1) != 0);
  };
  if (node.op == "ReduceL1") return reduce("ReduceSum", Abs(x));
  if (node.op == "ReduceSumSquare") return reduce("ReduceSum", Square(x));
  if (node.op == "ReduceL2" && IsFloat(x.dtype())) return Sqrt(reduce("ReduceSum", Square(x)));
  if (node.op != "ReduceMean" || !IsStatic(x.shape())) return reduce(node.op, x);
  const Value sum = reduce("ReduceSum", x);
  return sum / (static_cast<double>(ElementCount(x.shape())) / static_cast<double>(ElementCount(sum.shape())));
}

Value PlainForm(const Node& node, const Values& inputs) {
  const Value x = inputs[0];
  const std::string& op = node.op;
  if (op.starts_with("Reduce")) return PlainReduction(node, inputs);
  if (op == "Identity") return x;
  if (op == "Reciprocal") return 1 / x;
  if (const Tensor* shape = op == "ConstantOfShape" ? BuilderOf(x).ConstantOf(x) : nullptr) {
    const auto given = node.attributes.find("value");
    const Tensor fill =
        given == node.attributes.end() ? Tensor::Scalar(DType::kFloat32, 0) : std::get<Tensor>(given->second);
    return Emit("Expand", {BuilderOf(x).Constant(fill.Reshaped({})), BuilderOf(x).Constant(*shape)});
  }
  if (op == "IsNaN") return Not(Equal(x, x));
  if (op == "Sigmoid") return 1 / (1 + Exp(-x));
  if (op == "Relu") return Max(x, 0);
  if (op == "GreaterOrEqual") return LessOrEqual(inputs.at(1), x);
  if (op == "Clip" && node.attributes.empty()) {
    const Value raised = inputs.size() > 1 && inputs[1] ? Max(x, inputs[1]) : x;
    return inputs.size() > 2 && inputs[2] ? Min(raised, inputs[2]) : raised;
  }
  if (op == "Sum" || op == "Max" || op == "Min") {
    return std::accumulate(inputs.begin() + 1, inputs.end(), x, [&](Value a, Value b) {
      return op == "Sum" ? a + b : op == "Max" ? Max(a, b) : Min(a, b);
    });
  }
  if (op != "Unsqueeze" && op != "Squeeze" && op != "Flatten" && op != "Reshape") return {};
  GraphBuilder& builder = BuilderOf(x);
  const Value shaped = builder.Add(node, inputs)[0];
  const std::optional<Shape> shape = builder.TypeOf(shaped).shape;
  return shape && IsStatic(*shape) ? Reshape(x, *shape) : shaped;
}

}  // namespace

Values InPlainForm(const Node& node, const Values& inputs) {
  const bool has_sizes = node.Is("", "Split") && inputs.size() > 1 && inputs[1];
  if (const Tensor* sizes = has_sizes ? BuilderOf(inputs[1]).ConstantOf(inputs[1]) : nullptr) {
    Values parts;
    for (int64_t end = 0; const int64_t size : sizes->ToInts()) {
      end += size;
      parts.push_back(Slice(inputs[0], node.Int("axis"), end - size, end));
    }
    return parts;
  }
  const Value plain = node.domain.empty() && !inputs.empty() && inputs[0] ? PlainForm(node, inputs) : Value();
  return plain ? Values{plain} : Values();
}

}  // namespace onnx_resume
