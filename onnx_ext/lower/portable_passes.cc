#include "onnx_ext/lower/portable_passes.h"

#include <algorithm>
#include <cmath>

#include "onnx_ext/lower/portable_forms.h"

namespace onnx_resume::portable {
namespace {

Value Narrowed(Value x) {
  const BuiltNode* constant = MadeBy(x, "Constant");
  if (!constant) return ToFloat(x);
  const auto value = constant->Get<Tensor>("value");
  return value.shape().empty() ? BuilderOf(x).Constant(value.Item(), DType::kFloat32)
                               : BuilderOf(x).Constant(value.Cast(DType::kFloat32));
}

}  // namespace

Values WithoutDoubles(const Node& node, const Values& inputs) {
  const auto is_double = [](Value input) { return input && input.dtype() == DType::kFloat64; };
  if (node.Is("", "Cast") && DTypeFromOnnx(node.Int("to")) == DType::kFloat64) return {Narrowed(inputs.at(0))};
  if (const auto fill = node.Get<Tensor>("value"); node.Is("", "ConstantOfShape") && fill.dtype() == DType::kFloat64)
    return {Emit(node.op, inputs, {{"value", fill.Cast(DType::kFloat32)}})};
  if (std::ranges::none_of(inputs, is_double) || node.op == "Scan" || node.op == "Loop") return {};
  GraphBuilder& builder = BuilderOf(inputs[0]);
  const Tensor* first = builder.ConstantOf(inputs[0]);
  const double number = first && first->shape().empty() ? first->Item() : NAN;
  // Bias correction is 1 - beta^t, of which float32 would lose most digits.
  if (node.Is("", "Pow") && number > 0) return {Exp(Narrowed(inputs.at(1)) * std::log(number))};
  if (const BuiltNode* power = node.Is("", "Sub") && number == 1 ? MadeBy(inputs.at(1), "Exp") : nullptr) {
    const Value z = power->in[0];
    Value series = 1 + z * (1.0 / 8);
    for (int k = 7; k > 1; --k) series = 1 + z * series * (1.0 / k);
    return {Where(Less(Abs(z), 0.5), -z * series, 1 - inputs[1])};
  }
  Values narrowed = inputs;
  for (Value& input : narrowed) input = is_double(input) ? Narrowed(input) : input;
  return builder.Add(node, narrowed);
}

Values WithVectorsForScalars(const Node& node, const Values& inputs) {
  static const Strings as_they_are = {"Add",   "Cast",    "Constant", "Div", "Gather",    "Identity", "Mul",
                                      "Range", "Reshape", "Squeeze",  "Sub", "Unsqueeze", "Where"};
  if (std::ranges::count(as_they_are, node.op) > 0 || !node.domain.empty() || node.outputs.size() != 1 ||
      inputs.empty() || node.attributes.contains("body"))
    return {};
  GraphBuilder& builder = BuilderOf(inputs[0]);
  const auto is_scalar = [&](Value value) { return value && builder.TypeOf(value).shape == Shape{}; };
  const bool gives_scalar = is_scalar(builder.Add(node, inputs)[0]);
  if (node.op == "Shape" || (!gives_scalar && std::ranges::none_of(inputs, is_scalar))) return {};
  Values vectors = inputs;
  for (Value& input : vectors) input = is_scalar(input) ? Unsqueeze(input, {0}) : input;
  Attributes attributes = node.attributes;
  if (gives_scalar && attributes.contains("keepdims")) attributes["keepdims"] = int64_t{1};
  const Value result = Emit(node.op, vectors, attributes);
  return {gives_scalar ? Squeeze(result, AxisRange(0, result.rank())) : result};
}

Values WithBoundsInRange(const Node& node, const Values& inputs) {
  if (!node.Is("", "Slice") || inputs.size() < 4 || !BuilderOf(inputs[0]).TypeOf(inputs[0]).shape) return {};
  const Original o{node, inputs, inputs[0]};
  const Ints steps = o.Constant(4) ? o.Constant(4)->ToInts() : Ints{1};
  if ((o.Constant(1) && o.Constant(2)) || !o.Constant(3) || std::ranges::min(steps) < 1 ||
      (inputs.size() > 4 && !o.Constant(4)))
    return {};
  Dims dims;
  for (const int64_t axis : o.Constant(3)->ToInts()) dims.push_back(DimOf(o.x, axis));
  const Value extents = Pack(o.builder(), dims);
  Values bounded = inputs;
  for (const size_t i : {1, 2}) {
    const Value bound = Cast(inputs[i], DType::kInt64);
    bounded[i] = Max(Min(bound, extents) + extents * Indicator(Less(bound, 0), bound), 0);
  }
  for (size_t i = 3; i < inputs.size(); ++i) bounded[i] = Cast(inputs[i], DType::kInt64);
  return {Emit("Slice", bounded)};
}

}  // namespace onnx_resume::portable
