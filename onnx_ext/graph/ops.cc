#include "onnx_ext/graph/ops.h"

#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <numeric>

#include "base/refusal.h"
#include "optimizers/program.h"

namespace onnx_resume {

Value Emit(const std::string& op, const Values& inputs, Attributes attributes) {
  return BuilderOf(inputs.at(0)).Add({.op = op, .attributes = std::move(attributes)}, inputs)[0];
}

const BuiltNode* MadeBy(Value value, std::string_view op) {
  const int producer = value ? BuilderOf(value).ProducerOf(value) : -1;
  return producer >= 0 && BuilderOf(value).node(producer).Is("", op) ? &BuilderOf(value).node(producer) : nullptr;
}

Value Unreshaped(Value x) {
  while (const BuiltNode* reshape = MadeBy(x, "Reshape")) x = reshape->in[0];
  return x;
}

Dim Dim::Combine(Op op, Dim a, Dim b) {
  if (op == Op::kDiv && b.known() && b.number_ == 0) Refuse(Invalid("a size or stride is zero"));
  if (a.known() && b.known()) {
    return static_cast<int64_t>(
        EvaluateScalar(op, DType::kInt64, static_cast<double>(a.number_), static_cast<double>(b.number_)));
  }
  const int64_t neutral = op == Op::kMul || op == Op::kDiv ? 1 : 0;
  if (op != Op::kMax && b.known() && b.number_ == neutral) return a;
  if ((op == Op::kAdd || op == Op::kMul) && a.known() && a.number_ == neutral) return b;
  GraphBuilder& builder = BuilderOf(a.known() ? b.value_ : a.value_);
  return Dim(builder.Apply(op, Values{a.In(builder), b.In(builder)}, {}));
}

int64_t Axis(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank) Refuse(Invalid("a tensor of rank ", rank, " has no axis ", axis));
  return axis < 0 ? axis + rank : axis;
}

Ints AxisRange(int64_t begin, int64_t end) {
  Ints axes(std::max<int64_t>(end - begin, 0));
  std::iota(axes.begin(), axes.end(), begin);
  return axes;
}

Dim DimOf(Value x, int64_t axis) {
  axis = Axis(axis, x.rank());
  const int64_t extent = x.shape()[axis];
  return extent >= 0 ? Dim(extent) : Dim(Emit("Shape", {x}, {{"start", axis}, {"end", axis + 1}}));
}

Dims DimsOf(Value x) { return DimsOf(x, 0, x.rank()); }

Dims DimsOf(Value x, int64_t begin, int64_t end) {
  Dims dims;
  for (int64_t axis = begin; axis < end; ++axis) dims.push_back(DimOf(x, axis));
  return dims;
}

Dims Join(Dims first, const Dims& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Dim Product(const Dims& dims) { return std::accumulate(dims.begin(), dims.end(), Dim(1), std::multiplies<>()); }

bool AllKnown(const Dims& dims) { return std::ranges::all_of(dims, &Dim::known); }

Ints Numbers(const Dims& known) {
  Ints numbers(known.size());
  std::ranges::transform(known, numbers.begin(), &Dim::number);
  return numbers;
}

Value Pack(GraphBuilder& builder, const Dims& dims) {
  if (AllKnown(dims)) return builder.Constant(Numbers(dims));
  Values parts;
  for (const Dim& dim : dims) parts.push_back(dim.In(builder));
  return Concat(parts, 0);
}

Value ScalarOf(GraphBuilder& builder, Dim dim, DType dtype) {
  return dim.known() ? builder.Constant(static_cast<double>(dim.number()), dtype)
                     : Cast(Squeeze(dim.In(builder), {0}), dtype);
}

Value Iota(GraphBuilder& builder, Dim count) {
  const Value range = Emit("Range", {builder.Constant(0, DType::kInt64), ScalarOf(builder, count, DType::kInt64),
                                     builder.Constant(1, DType::kInt64)});
  return ReshapeTo(range, {count});
}

Value ReshapeTo(Value x, const Dims& dims) {
  GraphBuilder& builder = BuilderOf(x);
  if (AllKnown(dims) && builder.TypeOf(x).shape == Numbers(dims)) return x;
  // By default, a 0 stands for the extent that the input has there.
  const bool is_empty = std::ranges::any_of(dims, [](const Dim& dim) { return dim.known() && dim.number() == 0; });
  return Emit("Reshape", {x, Pack(builder, dims)}, is_empty ? Attributes{{"allowzero", 1}} : Attributes());
}

Value ExpandTo(Value x, const Dims& dims) { return dims.empty() ? x : Emit("Expand", {x, Pack(BuilderOf(x), dims)}); }

Value Full(GraphBuilder& builder, const Dims& dims, double value, DType dtype) {
  if (dims.empty()) return builder.Constant(value, dtype);
  return Emit("ConstantOfShape", {Pack(builder, dims)}, {{"value", Tensor::Filled(dtype, {1}, value)}});
}

Value Unsqueeze(Value x, const Ints& axes) {
  return axes.empty() ? x : Emit("Unsqueeze", {x, BuilderOf(x).Constant(axes)});
}
Value Squeeze(Value x, const Ints& axes) {
  return axes.empty() ? x : Emit("Squeeze", {x, BuilderOf(x).Constant(axes)});
}

Value MoveAxis(Value x, int64_t from, int64_t to) {
  Ints order = AxisRange(0, x.rank());
  order.erase(order.begin() + Axis(from, x.rank()));
  order.insert(order.begin() + Axis(to, x.rank()), Axis(from, x.rank()));
  return Transpose(x, order);
}

Value Concat(const Values& parts, int64_t axis) {
  return parts.size() == 1 ? parts[0] : Emit("Concat", parts, {{"axis", axis}});
}

Value Slice(Value x, int64_t axis, Dim begin, Dim end, int64_t step) {
  GraphBuilder& builder = BuilderOf(x);
  axis = Axis(axis, x.rank());
  const Value slice = Emit(
      "Slice", {x, begin.In(builder), end.In(builder), builder.Constant(Ints{axis}), builder.Constant(Ints{step})});
  if (begin.known() && end.known()) return slice;
  // Inference forgets every extent when a bound is dynamic.
  Dims dims = DimsOf(x);
  dims[axis] = DimOf(slice, axis);
  return ReshapeTo(slice, dims);
}

Value Reverse(Value x, int64_t axis) {
  const Value reversed = Slice(x, axis, -1, INT32_MIN, -1);
  return IsStatic(x.shape()) ? reversed : ReshapeTo(reversed, DimsOf(x));
}

Value RepeatEach(Value x, int64_t axis, Dim times) {
  Dims dims = DimsOf(x);
  Dims spread = dims;
  spread.insert(spread.begin() + axis + 1, times);
  dims[axis] = dims[axis] * times;
  return ReshapeTo(ExpandTo(Unsqueeze(x, {axis + 1}), spread), dims);
}

Value Take(Value x, int64_t axis, int64_t index) {
  return Emit("Gather", {x, BuilderOf(x).Constant(static_cast<double>(index), DType::kInt64)}, {{"axis", axis}});
}

Value Pad(Value x, int64_t first_axis, const Dims& before, const Dims& after, double fill) {
  GraphBuilder& builder = BuilderOf(x);
  const int64_t rank = x.rank();
  Dims pads(2 * rank, 0);
  Dims padded = DimsOf(x);
  for (int64_t i = 0; i < std::ssize(before); ++i) {
    const int64_t axis = Axis(first_axis + i, rank);
    pads[axis] = before[i];
    pads[rank + axis] = after.at(i);
    padded[axis] = padded[axis] + before[i] + after[i];
  }
  if (AllKnown(pads) && Numbers(pads) == Ints(2 * rank, 0)) return x;
  const Value result = Emit("Pad", {x, Pack(builder, pads), builder.Constant(fill, x.dtype())});
  return AllKnown(pads) ? result : ReshapeTo(result, padded);
}

Value ScatterAdd(Value updates, int64_t axis, Value indices, Dim extent) {
  Dims dims = DimsOf(updates);
  // Not ScatterND: ONNX Runtime runs that on several threads, which lose updates when an index repeats.
  const Value spread =
      dims.size() == 1 ? indices : ExpandTo(Unsqueeze(indices, AxisRange(1, updates.rank() - axis)), dims);
  dims[axis] = extent;
  GraphBuilder& builder = BuilderOf(updates);
  const Value sums = Emit("ScatterElements", {Full(builder, dims, 0, updates.dtype()), spread, updates},
                          {{"axis", axis}, {"reduction", "add"}});
  if (updates.dtype() == DType::kFloat32 && dims.size() > 1 && axis >= 0) {
    const Node kernel{.op = "ScatterAdd", .domain = kKernelDomain, .attributes = {{"axis", Ints{axis}}}};
    const Values inputs = {updates, Cast(indices, DType::kInt64), extent.In(builder)};
    builder.SetShortcut(sums, builder.Add(kernel, inputs, {builder.TypeOf(sums)})[0]);
  }
  return sums;
}

Value Reduce(const std::string& op, Value x, const Ints& axes, bool keep_axes) {
  if (axes.empty()) return x;
  GraphBuilder& builder = BuilderOf(x);
  Ints positive;
  for (const int64_t axis : axes) positive.push_back(Axis(axis, x.rank()));
  const Attributes::value_type keep{"keepdims", int64_t{keep_axes}};
  if (builder.opset() >= 18 || op == "ReduceSum") return Emit(op, {x, builder.Constant(positive)}, {keep});
  return Emit(op, {x}, {keep, {"axes", positive}});
}

Moments ChannelMoments(Value x) {
  Ints axes = AxisRange(1, x.rank());
  axes.at(0) = 0;
  const Value mean = Mean(x, axes);
  return {mean, Mean(Square(x - PerChannel(mean, x.rank())), axes)};
}

Value NormalizeChannels(Value x, const Moments& moments, Value scale, Value bias, double epsilon) {
  const int64_t rank = x.rank();
  return (x - PerChannel(moments.mean, rank)) * PerChannel(scale / Sqrt(moments.variance + epsilon), rank) +
         PerChannel(bias, rank);
}

Strings EinsumSubscripts(const Node& node, const Values& inputs) {
  const std::string equation = absl::StrReplaceAll(node.Get<std::string>("equation"), {{" ", ""}});
  const Strings sides = absl::StrSplit(equation, "->");
  Strings terms = absl::StrSplit(sides[0], ',');
  std::string implicit = equation.find("...") == std::string::npos ? "" : "...";
  std::string unused;
  for (const char letter : std::string_view("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz")) {
    const auto uses = std::ranges::count(sides[0], letter);
    if (uses == 0) unused += letter;
    if (uses == 1) implicit += letter;
  }
  terms.push_back(sides.size() > 1 ? sides[1] : implicit);
  for (size_t i = 0, most = 0; i < terms.size(); ++i) {
    const size_t dots = terms[i].find("...");
    if (dots == std::string::npos) continue;
    const size_t covered = i + 1 < terms.size() ? inputs.at(i).rank() + 3 - terms[i].size() : most;
    most = std::max(most, covered);
    terms[i].replace(dots, 3, unused.substr(unused.size() - covered));
  }
  return terms;
}

Value StopGradient(Value x) {
  GraphBuilder& builder = BuilderOf(x);
  return builder.Add({"StopGradient", kOwnDomain}, {x}, {builder.TypeOf(x)})[0];
}

}  // namespace onnx_resume
