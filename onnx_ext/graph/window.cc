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
