// Convolutions and pooling.
#include "onnx_ext/graph/window.h"

#include "onnx_ext/gradient/rules.h"
#include "optimizers/support/refusal.h"

namespace onnx_resume {
namespace {

using B = const Backward&;

Dims Spatial(Value x) { return DimsOf(x, 2, x.rank()); }

// `wide` is the side that the window moves over: the input, or for ConvTranspose the output.
Window WindowOf(B b, Value wide) {
  const BuiltNode& node = b.node;
  const auto rank = static_cast<size_t>(wide.rank() - 2);
  const Shape kernel = b.In(1) ? b.In(1).shape() : Shape(2);
  Window window{.size = node.Get("kernel_shape", Ints(kernel.begin() + 2, kernel.end())),
                .strides = node.Get("strides", Ints(rank, 1)),
                .dilations = node.Get("dilations", Ints(rank, 1)),
                .groups = node.Int("group", 1)};
  if (!IsStatic(window.size)) Refuse(Unsupported("the size of its kernel is dynamic. Give it a kernel_shape."));
  const auto auto_pad = node.Get<std::string>("auto_pad");
  if (node.attributes.contains("output_shape")) {
    const Ints extra = node.Get("output_padding", Ints(rank, 0));
    for (size_t axis = 0; axis < rank; ++axis) {
      const auto spatial = static_cast<int64_t>(axis) + 2;
      const Dim excess = (DimOf(b.In(0), spatial) - 1) * window.strides[axis] + window.Reach(axis) + extra.at(axis) -
                         DimOf(wide, spatial);
      const Dim total = excess.AtLeast(0);
      window.before.push_back(auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2);
      window.after.push_back(excess - window.before.back());
    }
  } else if (auto_pad.starts_with("SAME")) {
    window.PadSame(Spatial(wide), auto_pad == "SAME_LOWER");
  } else {
    const Ints pads = node.Get("pads", Ints(2 * rank, 0));
    window.before.assign(pads.begin(), pads.begin() + static_cast<int64_t>(rank));
    window.after.assign(pads.begin() + static_cast<int64_t>(rank), pads.end());
  }
  return window;
}

// A convolution too: the batch takes the place of the channels, and `narrow` that of the kernel.
Value KernelGradient(Value wide, Value narrow, const Window& window) {
  Window swapped = window;
  std::swap(swapped.strides, swapped.dilations);
  // Trim what no window reached, so that the result has the kernel's size.
  for (size_t axis = 0; axis < window.size.size(); ++axis) {
    const auto spatial = static_cast<int64_t>(axis) + 2;
    const Dim covered = (DimOf(narrow, spatial) - 1) * window.strides[axis] + window.Reach(axis);
    swapped.after[axis] = covered - window.before[axis] - DimOf(wide, spatial);
  }
  const Dim batch = DimOf(wide, 0);
  const Dim per_group = DimOf(wide, 1) / window.groups;
  Value images = MoveAxis(wide, 1, 0);
  if (window.groups > 1) {
    const Value grouped = ReshapeTo(wide, {batch, window.groups, per_group, Product(Spatial(wide))});
    images = ReshapeTo(Transpose(grouped, {2, 1, 0, 3}), Join({per_group, batch * window.groups}, Spatial(wide)));
  }
  return MoveAxis(Convolve(images, MoveAxis(narrow, 1, 0), swapped), 1, 0);
}

Value BiasGradient(B b) {
  Ints axes = AxisRange(1, b.g.rank());
  axes[0] = 0;
  return Sum(b.g, axes);
}

Value ConvGradient(B b) {
  if (b.input == 2) return BiasGradient(b);
  const Window window = WindowOf(b, b.In(0));
  return b.input == 0 ? ConvolveTransposed(b.g, b.In(1), window, Spatial(b.x)) : KernelGradient(b.In(0), b.g, window);
}

Value ConvTransposeGradient(B b) {
  if (b.input == 2) return BiasGradient(b);
  Window window = WindowOf(b, b.y);
  if (b.input == 1) return KernelGradient(b.g, b.In(0), window);
  // An output_padding of a stride or more would add positions.
  const Ints extra = b.node.Get("output_padding", Ints(window.size.size(), 0));
  for (size_t axis = 0; axis < extra.size(); ++axis) {
    if (extra[axis] >= window.strides[axis]) window.after[axis] = window.after[axis] - extra[axis];
  }
  return Convolve(b.g, b.In(1), window);
}

Value MaxPoolGradient(B b) {
  Node with_indices{.op = "MaxPool", .outputs = {"", ""}, .attributes = b.node.attributes};
  with_indices.attributes.erase("storage_order");
  const Value indices = b.builder().Add(with_indices, {b.x})[1];
  const Dims flat = {Product(DimsOf(b.y))};
  return ReshapeTo(ScatterAdd(ReshapeTo(b.g, flat), 0, ReshapeTo(indices, flat), Product(DimsOf(b.x))), DimsOf(b.x));
}

// Pooling ones gives the share of each window's divisor that lies in the input. Summing ones gives that number.
Value AveragePoolGradient(B b) {
  GraphBuilder& builder = b.builder();
  Window window = WindowOf(b, b.x);
  for (size_t axis = 0; axis < window.size.size(); ++axis) {
    const auto spatial = static_cast<int64_t>(axis) + 2;
    window.after[axis] = (DimOf(b.y, spatial) - 1) * window.strides[axis] + window.Reach(axis) - window.before[axis] -
                         DimOf(b.x, spatial);
  }
  const Value ones = Full(builder, Join({1, 1}, Spatial(b.x)), 1, b.x.dtype());
  const Value kernel = Full(builder, Join({1, 1}, Dims(window.size.begin(), window.size.end())), 1, b.x.dtype());
  const Value inverse_divisor = Emit("AveragePool", {ones}, b.node.attributes) / Convolve(ones, kernel, window);
  const Value planes = ReshapeTo(b.g * inverse_divisor, Join({Product(DimsOf(b.y, 0, 2)), 1}, Spatial(b.y)));
  return ReshapeTo(ConvolveTransposed(planes, kernel, window, Spatial(b.x)), DimsOf(b.x));
}

}  // namespace

std::vector<GradientRule> WindowGradients() {
  return {{"AveragePool", AveragePoolGradient},
          {"Conv", ConvGradient},
          {"ConvTranspose", ConvTransposeGradient},
          {"MaxPool", MaxPoolGradient}};
}

}  // namespace onnx_resume
