#include "onnx_ext/graph/window.h"

#include <algorithm>

namespace onnx_resume {
namespace {

Attributes Movement(const Window& window) {
  return {{"strides", window.strides}, {"dilations", window.dilations}, {"group", window.groups}};
}

bool FitsAttribute(const Dims& pads) {
  return std::ranges::all_of(pads, [](const Dim& pad) { return pad.known() && pad.number() >= 0; });
}

}  // namespace

void Window::PadSame(const Dims& extents, bool odd_first) {
  before.clear();
  after.clear();
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    const Dim last_start = (extents[axis] - 1) / strides[axis] * strides[axis];
    const Dim total = strides[axis] == 1 ? Reach(axis) - 1 : (last_start + Reach(axis) - extents[axis]).AtLeast(0);
    before.push_back(odd_first ? total - total / 2 : total / 2);
    after.push_back(total - before.back());
  }
}

std::optional<Window> WindowOfPool(const Node& node, Value x) {
  Window window{.size = node.Get<Ints>("kernel_shape")};
  const auto rank = std::ssize(window.size);
  window.strides = node.Get("strides", Ints(rank, 1));
  window.dilations = node.Get("dilations", Ints(rank, 1));
  const Ints pads = node.Get("pads", Ints(2 * rank, 0));
  if (x.rank() != rank + 2 || std::ssize(pads) != 2 * rank || std::ssize(window.strides) != rank ||
      std::ssize(window.dilations) != rank ||
      std::ranges::any_of(window.strides, [](int64_t stride) { return stride < 1; }))
    return std::nullopt;
  window.before.assign(pads.begin(), pads.begin() + rank);
  window.after.assign(pads.begin() + rank, pads.end());
  return window;
}

Value WindowKernel(std::string op, Values inputs, const Window& window, Value like) {
  constexpr size_t kMostAxes = 3;
  GraphBuilder& builder = BuilderOf(like);
  if (like.dtype() != DType::kFloat32 || !builder.TypeOf(like).shape || window.size.empty() ||
      window.size.size() > kMostAxes || !IsStatic(window.size) || window.groups < 1 || !FitsAttribute(window.Pads()))
    return {};
  // A window that lies wholly in the padding is left to the standard nodes.
  for (size_t axis = 0; axis < window.size.size(); ++axis) {
    if (window.before[axis].AtLeast(window.after[axis]).number() >= window.Reach(axis)) return {};
  }
  std::erase_if(inputs, [](Value input) { return !input; });
  const Attributes attributes = {{"size", window.size},
                                 {"strides", window.strides},
                                 {"dilations", window.dilations},
                                 {"pads", Numbers(window.Pads())},
                                 {"groups", Ints{window.groups}}};
  return builder.Add({.op = std::move(op), .domain = kKernelDomain, .attributes = attributes}, inputs,
                     {builder.TypeOf(like)})[0];
}

Value Convolve(Value x, Value kernel, const Window& window) {
  Attributes attributes = Movement(window);
  if (!FitsAttribute(window.Pads())) return Emit("Conv", {Pad(x, 2, window.before, window.after), kernel}, attributes);
  attributes["pads"] = Numbers(window.Pads());
  return Emit("Conv", {x, kernel}, attributes);
}

Value ConvolveTransposed(Value y, Value kernel, const Window& window, const Dims& extents) {
  Dims head;
  Dims tail;  // What the windows cover beyond the end; negative if they stop short of it.
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    const Dim covered = (DimOf(y, 2 + static_cast<int64_t>(axis)) - 1) * window.strides[axis] + window.Reach(axis);
    head.push_back(Dim(0) - window.before[axis]);
    tail.push_back(covered - window.before[axis] - extents[axis]);
  }
  Attributes attributes = Movement(window);
  if (const Dims pads = Join(window.before, tail); FitsAttribute(pads)) {
    attributes["pads"] = Numbers(pads);
    return Emit("ConvTranspose", {y, kernel}, attributes);
  }
  for (Dim& amount : tail) amount = Dim(0) - amount;
  const Value result = Pad(Emit("ConvTranspose", {y, kernel}, attributes), 2, head, tail);
  return ReshapeTo(result, Join(DimsOf(result, 0, 2), extents));
}

}  // namespace onnx_resume
