#include "onnx_ext/lower/channels_last.h"

#include <algorithm>
#include <set>

#include "onnx_ext/graph/window.h"
#include "onnx_ext/lower/loop_terms.h"

namespace onnx_resume {
namespace {

constexpr int kLongestBroadcast = 8;

int64_t AxisInTwin(int64_t axis, int64_t rank) {
  axis = Axis(axis, rank);
  return axis == 0 ? 0 : axis == 1 ? rank - 1 : axis - 1;
}

Ints AxesInTwin(Ints axes, int64_t rank) {
  for (int64_t& axis : axes) axis = AxisInTwin(axis, rank);
  return axes;
}

Ints OrderOfTwin(int64_t rank) {
  Ints order = AxisRange(0, rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

TensorType TypeOfTwin(Value value) {
  Shape shape = value.shape();
  std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  return {value.dtype(), shape};
}

bool IsElementwise(const BuiltNode& node) {
  static const std::set<std::string_view> others = {"Cast",     "Elu",       "Gelu", "HardSigmoid", "HardSwish",
                                                    "Identity", "LeakyRelu", "Log",  "Mish",        "Pow",
                                                    "PRelu",    "Selu",      "Sign", "Softplus"};
  const std::optional<LoopTerm> term = LoopTermOf(node);
  return term ? !term->is_sum() && !term->extents : node.domain.empty() && others.contains(node.op);
}

std::optional<Window> WindowOfForward(const BuiltNode& node) {
  if (node.Get<std::string>("auto_pad", "NOTSET") != "NOTSET" || node.Int("ceil_mode") != 0) return std::nullopt;
  Node with_size = node;
  if (node.op != "MaxPool") {
    const Shape kernel = node.in.at(1).shape();
    if (kernel.size() < 3) return std::nullopt;
    with_size.attributes["kernel_shape"] = Ints(kernel.begin() + 2, kernel.end());
  }
  std::optional<Window> window = WindowOfPool(with_size, node.in[0]);
  if (window) window->groups = node.Int("group", 1);
  return window;
}

}  // namespace

void ChannelsLast::Visit(const BuiltNode& node) {
  const auto has_rank = [&](Value value) { return !value || builder_.TypeOf(value).shape; };
  if (node.out.size() != 1 || node.in.empty() || !node.in[0] || !has_rank(node.out[0]) ||
      !std::ranges::all_of(node.in, has_rank))
    return;
  if (const Value faster = Rewritten(node)) builder_.SetShortcut(node.out[0], faster);
}

Value ChannelsLast::Rewritten(const BuiltNode& node) {
  const Value result = node.out[0];
  const int64_t rank = result.rank();
  if (node.domain == kKernelDomain) return node.attributes.contains("strides") ? OfWindow(node) : Value();
  if (!node.domain.empty()) return {};
  const Value x = TwinOf(node.in[0]);
  if (node.op == "Conv" || (node.op == "MaxPool" && x)) {
    const std::optional<Window> window = WindowOfForward(node);
    const Value own =
        window ? WindowKernel(node.op == "Conv" ? "Convolution" : "MaxPooling", node.in, *window, result) : Value();
    return own ? OfWindow(builder_.node(builder_.ProducerOf(own))) : Value();
  }
  if (node.op == "ConvTranspose") return OfTransposedConvolution(node);
  if (node.op == "Expand" && node.in[1].shape() == Shape{rank}) broadcasts_[result.id()] = 1;
  const bool has_twin =
      std::ranges::any_of(node.in, [&](Value input) { return TwinOf(input) && input.rank() == rank; });
  if (IsElementwise(node)) {
    if (has_twin) return ToFirst(Elementwise(node), result);
    int length = 0;
    for (const Value input : node.in) {
      if (input && input.rank() > 0)
        length += broadcasts_.contains(input.id()) ? broadcasts_[input.id()] : kLongestBroadcast;
    }
    if (length < kLongestBroadcast) broadcasts_[result.id()] = length + 1;
    return {};
  }
  if (node.op == "Concat" && has_twin) {
    Values parts;
    for (const Value part : node.in) parts.push_back(ToLast(part, rank));
    return ToFirst(Concat(parts, AxisInTwin(node.Int("axis"), rank)), result);
  }
  if (!x) return {};
  if (node.op == "Shape") return OfShape(node, x);
  if (const Tensor* axes =
          node.op == "Slice" && node.in.size() > 3 && node.in[3] ? builder_.ConstantOf(node.in[3]) : nullptr) {
    Values inputs = node.in;
    inputs[0] = x;
    inputs[3] =
        builder_.Constant(Tensor::FromInts(axes->shape(), AxesInTwin(axes->ToInts(), rank)).Cast(axes->dtype()));
    return ToFirst(Emit("Slice", inputs), result);
  }
  if (node.op == "Transpose" && node.attributes.contains("perm")) {
    const Ints order = AxesInTwin(node.Get<Ints>("perm"), rank);
    return std::ranges::is_sorted(order) ? x : Transpose(x, order);
  }
  return OfReduction(node, x);
}

Value ChannelsLast::OfWindow(const BuiltNode& node) {
  const Value result = node.out[0];
  const bool is_of_kernel = node.op == "ConvolutionKernelGradient";
  Values inputs = node.in;
  inputs[0] = ToLast(inputs[0], result.rank());
  if (is_of_kernel || node.op == "MaxPoolGradient") inputs[1] = ToLast(inputs[1], result.rank());
  const Value own = builder_.Add({.op = node.op, .domain = kKernelDomain, .attributes = node.attributes}, inputs,
                                 {is_of_kernel ? builder_.TypeOf(result) : TypeOfTwin(result)})[0];
  return is_of_kernel ? own : ToFirst(own, result);
}

// It is the gradient of a convolution's input.
Value ChannelsLast::OfTransposedConvolution(const BuiltNode& node) {
  const Value result = node.out[0];
  const std::optional<Window> window = WindowOfForward(node);
  if (!window || node.attributes.contains("output_shape") || result.shape()[1] < 0) return {};
  const Value x = ToLast(node.in[0], result.rank());
  const Ints extra = node.Get("output_padding", Ints(window->size.size(), 0));
  Dims dims = {DimOf(x, 0), result.shape()[1]};
  for (size_t axis = 0; axis < window->size.size(); ++axis) {
    if (extra.at(axis) >= window->strides[axis]) return {};
    const Dim last_start = (DimOf(x, static_cast<int64_t>(axis) + 1) - 1) * window->strides[axis];
    dims.push_back(last_start + window->Reach(axis) + extra[axis] - window->before[axis] - window->after[axis]);
  }
  const Value own =
      WindowKernel("ConvolutionInputGradient", {node.in[0], node.in[1], Pack(builder_, dims)}, *window, result);
  if (!own) return {};
  const Value spread = OfWindow(builder_.node(builder_.ProducerOf(own)));
  return node.in.size() > 2 && node.in[2] ? ToFirst(TwinOf(spread) + node.in[2], result) : spread;
}

Value ChannelsLast::OfReduction(const BuiltNode& node, Value x) {
  const int64_t rank = x.rank();
  if (node.op == "GlobalAveragePool") return ToFirst(Mean(x, AxisRange(1, rank - 1), /*keep_axes=*/true), node.out[0]);
  const std::optional<LoopTerm> term = LoopTermOf(node);
  if (!term || !term->is_sum()) return {};
  Ints summed;
  Ints left;
  for (int64_t axis = 0; axis < rank; ++axis)
    ((term->sum.summed_axes >> axis & 1) != 0 ? summed : left).push_back(AxisInTwin(axis, rank));
  if (term->sum.keeps_axes) return ToFirst(Reduce(node.op, x, summed, /*keep_axes=*/true), node.out[0]);
  return std::ranges::is_sorted(left) ? Reduce(node.op, x, summed) : Value();
}

Value ChannelsLast::OfShape(const BuiltNode& node, Value x) {
  const int64_t rank = x.rank();
  const auto bound = [&](const char* key, int64_t absent) {
    const int64_t given = node.Int(key, absent);
    return std::clamp<int64_t>(given < 0 ? given + rank : given, 0, rank);
  };
  const Ints axes = AxesInTwin(AxisRange(bound("start", 0), std::max(bound("start", 0), bound("end", rank))), rank);
  if (axes.size() == 1) return Emit("Shape", {x}, {{"start", axes[0]}, {"end", axes[0] + 1}});
  return Emit("Gather", {Emit("Shape", {x}), builder_.Constant(axes)});
}

// Of an Expand too.
Value ChannelsLast::Elementwise(const BuiltNode& node) {
  const int64_t rank = node.out[0].rank();
  Values inputs = node.in;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool is_shape = node.op == "Expand" && i == 1;
    inputs[i] =
        is_shape ? Emit("Gather", {inputs[i], builder_.Constant(OrderOfTwin(rank))}) : OperandInTwin(inputs[i], rank);
  }
  return builder_.Add({.op = node.op, .attributes = node.attributes}, inputs, {TypeOfTwin(node.out[0])})[0];
}

// A number, or one for each channel, broadcasts there as it is.
Value ChannelsLast::OperandInTwin(Value value, int64_t rank) {
  if (!value || (value.rank() < 2 && value.shape() == Shape(value.rank(), 1))) return value;
  const BuiltNode* widened = MadeBy(builder_.Fastest(value), "Unsqueeze");
  const int64_t channels = value.rank() >= rank - 1 ? value.shape()[value.rank() - rank + 1] : 1;
  if (widened && channels != 1 && builder_.TypeOf(widened->in[0]).shape == Shape{channels}) return widened->in[0];
  return ToLast(value, rank);
}

Value ChannelsLast::TwinOf(Value value) const {
  const auto found = value ? twins_.find(builder_.Fastest(value).id()) : twins_.end();
  return found == twins_.end() ? Value() : found->second;
}

Value ChannelsLast::ToLast(Value value, int64_t rank) {
  value = builder_.Fastest(value);
  if (value.rank() == rank) {
    if (const Value twin = TwinOf(value)) return twin;
    if (broadcasts_.contains(value.id())) return Elementwise(builder_.node(builder_.ProducerOf(value)));
    const BuiltNode* moved = MadeBy(value, "Transpose");
    if (moved && moved->Get<Ints>("perm") == AxesInTwin(AxisRange(0, rank), rank)) return moved->in[0];
  }
  return Transpose(Unsqueeze(value, AxisRange(0, rank - value.rank())), OrderOfTwin(rank));
}

Value ChannelsLast::ToFirst(Value twin, Value original) {
  builder_.SetType(twin, TypeOfTwin(original));
  const Value first = Transpose(twin, AxesInTwin(AxisRange(0, twin.rank()), twin.rank()));
  twins_[first.id()] = twin;
  return first;
}

}  // namespace onnx_resume
