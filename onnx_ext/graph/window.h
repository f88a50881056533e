// Convolutions whose padding may be known only at run time. Tensors are [batch, channels, spatial...].
#pragma once

#include "onnx_ext/graph/ops.h"

namespace onnx_resume {

// How a window moves over the spatial axes.
struct Window {
  Ints size;
  Ints strides;
  Ints dilations;
  Dims before = {};
  Dims after = {};
  int64_t groups = 1;

  int64_t Reach(size_t axis) const { return (size[axis] - 1) * dilations[axis] + 1; }
  // Pads so that there are ceil(extent / stride) positions. The odd element goes to the end, unless `odd_first`.
  void PadSame(const Dims& extents, bool odd_first = false);
  // `before` then `after`, as ONNX's pads attribute has them.
  Dims Pads() const { return Join(before, after); }
};

// With the pads that the node lists. Nothing if its attributes do not fit x, which shape inference then reports.
std::optional<Window> WindowOfPool(const Node& node, Value x);

// That kernel of the trainer's, whose result has the type of `like`. Absent unless it takes the window and the inputs.
Value WindowKernel(std::string op, Values inputs, const Window& window, Value like);

// `kernel` is [output channels, input channels / groups, size...].
Value Convolve(Value x, Value kernel, const Window& window);

// The transpose of Convolve: from its result to a tensor with the spatial `extents` of its input.
Value ConvolveTransposed(Value y, Value kernel, const Window& window, const Dims& extents);

}  // namespace onnx_resume
