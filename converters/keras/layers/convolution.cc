// Convolution and pooling, in one to three dimensions. Kernels stay in Keras's layout, and nodes rearrange them.
#include "converters/keras/layers/convolution.h"

#include <algorithm>

#include "converters/graph/tensorflow_kernels.h"

namespace onnx_resume::keras {
namespace {

Value Images(LayerCall& c) { return ToChannelsFirst(c, c.x(c.spatial_rank() + 2)); }
Dims Spatial(Value x) { return DimsOf(x, 2, x.rank()); }

Ints PerAxis(LayerCall& c, const char* key, const Ints& fallback) {
  Ints values = c.config.IntList(key, fallback, c.spatial_rank());
  if (std::ssize(values) != c.spatial_rank() || std::ranges::min(values) < 1) {
    Refuse(Invalid("'", key, "' must be ", c.spatial_rank(), " positive numbers"));
  }
  return values;
}

Window UnpaddedWindow(LayerCall& c, const char* size_key) {
  const Ints ones(c.spatial_rank(), 1);
  const Ints size = PerAxis(c, size_key, {});
  const bool pools = size_key == std::string_view("pool_size");
  return {size, PerAxis(c, "strides", pools ? size : ones), PerAxis(c, "dilation_rate", ones), Dims(ones.size(), 0),
          Dims(ones.size(), 0)};
}

Window WindowOver(LayerCall& c, Value x, const char* size_key) {
  Window window = UnpaddedWindow(c, size_key);
  const std::string padding = c.config.Choice("padding", {"valid", "same", "causal"});
  if (padding == "same") window.PadSame(Spatial(x));
  if (padding == "causal") window.before[0] = window.Reach(0) - 1;
  return window;
}

Value Kernel(LayerCall& c, const std::string& role, Shape size, int64_t a, int64_t b) {
  size.insert(size.end(), {a, b});
  return KernelOutputsFirst(c.Weight(role, size));
}

Value Depthwise(LayerCall& c, const std::string& role) {
  // Keras 2 lists what these layers inherit from Conv and never use.
  c.config.Ignore({"kernel_regularizer", "kernel_constraint", "groups"});
  const Value x = Images(c);
  const Window window = WindowOver(c, x, "kernel_size");
  Shape stored = window.size;
  stored.insert(stored.end(), {c.Extent(x, 1), c.config.Count("depth_multiplier", 1)});
  return ConvolveDepthwise(x, c.Weight(role, stored), window);
}

Flows BiasAndActivate(LayerCall& c, Value y) {
  const int64_t channels = c.Extent(y, 1);
  if (c.config.Flag("use_bias", true)) y = y + Unsqueeze(c.Weight("bias", {channels}), AxisRange(1, y.rank() - 1));
  return {Activate(c, FromChannelsFirst(c, y))};
}

Flows Conv(LayerCall& c) {
  c.config.RequireOff({"lora_rank"});
  const Value x = Images(c);
  Window window = WindowOver(c, x, "kernel_size");
  window.groups = c.config.Count("groups", 1);
  return BiasAndActivate(
      c,
      Convolve(x, Kernel(c, "kernel", window.size, c.Extent(x, 1) / window.groups, c.config.Count("filters")), window));
}

Flows DepthwiseConv(LayerCall& c) { return BiasAndActivate(c, Depthwise(c, "depthwise_kernel")); }

Flows SeparableConv(LayerCall& c) {
  const Value x = Depthwise(c, "depthwise_kernel");
  const Value kernel =
      Kernel(c, "pointwise_kernel", Shape(c.spatial_rank(), 1), c.Extent(x, 1), c.config.Count("filters"));
  return BiasAndActivate(c, Emit("Conv", {x, kernel}));
}

// The gradient of a convolution whose input has the output's size.
Flows ConvTranspose(LayerCall& c) {
  c.config.Ignore({"groups"});
  const Value x = Images(c);
  Window window = UnpaddedWindow(c, "kernel_size");
  const bool same = c.config.Choice("padding", {"valid", "same"}) == "same";
  const Ints extra = c.config.IntList("output_padding", {}, c.spatial_rank());
  Dims extents = Spatial(x);
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    const int64_t stride = window.strides[axis];
    const int64_t reach = window.Reach(axis);
    const int64_t last =
        extra.empty() ? std::max(same ? 0 : reach, stride) : (same ? reach % 2 : reach) + extra.at(axis);
    extents[axis] = (extents[axis] - 1) * stride + last;
    if (same) window.before[axis] = std::max<int64_t>(reach - last, 0) / 2;
  }
  const Value kernel = Kernel(c, "kernel", window.size, c.config.Count("filters"), c.Extent(x, 1));
  return BiasAndActivate(c, ConvolveTransposed(x, kernel, window, extents));
}

// Where padding is uneven, the torch backend up to Keras 3.15 averages over repeated edges. The rest leave it out.
bool RepeatsEdges(LayerCall& c, const Window& window) {
  if (!c.dialect().keras3() || c.dialect().AtLeast(3, 16)) return false;
  const bool known = AllKnown(window.Pads());
  if (known && Numbers(window.before) == Numbers(window.after)) return false;
  if (c.dialect().backend.empty() && !c.dialect().compiled) {
    c.run().Ask({"Was the backend torch, which pads average pooling differently?",
                 "keras-backend",
                 {"torch"},
                 "The backend was not torch."});
  }
  if (c.dialect().backend != "torch") return false;
  if (!known) Refuse(Unsupported("on the torch backend its padding depends on the input's size, which is not fixed."));
  return true;
}

Flows Pooling(LayerCall& c) {
  const bool average = c.class_name().starts_with("Average");
  const Value x = Images(c);
  const Window window = WindowOver(c, x, "pool_size");
  if (!average || !RepeatsEdges(c, window)) return {{FromChannelsFirst(c, PoolWithoutPadding(x, window, average))}};
  const Dims pads = Join(Join({0, 0}, window.before), Join({0, 0}, window.after));
  const Value padded = Emit("Pad", {x, Pack(c.builder(), pads)}, {{"mode", "edge"}});
  const Attributes attributes = {{"kernel_shape", window.size}, {"strides", window.strides}};
  return {{FromChannelsFirst(c, Emit("AveragePool", {padded}, attributes))}};
}

Flows GlobalPooling(LayerCall& c) {
  const Value x = c.x(c.spatial_rank() + 2);
  const Ints axes = ChannelsFirst(c) ? AxisRange(2, x.rank()) : AxisRange(1, x.rank() - 1);
  const bool keep = c.config.Flag("keepdims");
  if (c.class_name().starts_with("GlobalMax")) return {{Reduce("ReduceMax", x, axes, keep)}};
  if (c.spatial_rank() != 1 || !c.mask()) return {{Mean(x, axes, keep)}};
  const Value weights = Unsqueeze(ToFloat(c.mask()), {ChannelsFirst(c) ? 1 : 2});
  return {{Sum(x * weights, axes, keep) / Sum(weights, axes, keep)}};
}

}  // namespace

Value ConvolveChannelsLast(LayerCall& call, Value images, Value kernel, bool keeps_size) {
  const Value x = MoveAxis(images, -1, 1);
  Window window = WindowOver(call, x, "kernel_size");
  if (keeps_size) {
    const Ints ones(call.spatial_rank(), 1);
    window = {window.size, ones, ones, Dims(ones.size(), 0), Dims(ones.size(), 0)};
    window.PadSame(Spatial(x));
  }
  return MoveAxis(Convolve(x, KernelOutputsFirst(kernel), window), 1, -1);
}

std::vector<LayerEntry> ConvolutionLayers() {
  return {
      {"Conv1D", Conv},
      {"Conv2D", Conv},
      {"Conv3D", Conv},
      {"Conv1DTranspose", ConvTranspose},
      {"Conv2DTranspose", ConvTranspose},
      {"Conv3DTranspose", ConvTranspose},
      {"DepthwiseConv1D", DepthwiseConv},
      {"DepthwiseConv2D", DepthwiseConv},
      {"SeparableConv1D", SeparableConv},
      {"SeparableConv2D", SeparableConv},
      {"AveragePooling1D", Pooling},
      {"AveragePooling2D", Pooling},
      {"AveragePooling3D", Pooling},
      {"MaxPooling1D", Pooling},
      {"MaxPooling2D", Pooling},
      {"MaxPooling3D", Pooling},
      {"GlobalAveragePooling1D", GlobalPooling},
      {"GlobalAveragePooling2D", GlobalPooling},
      {"GlobalAveragePooling3D", GlobalPooling},
      {"GlobalMaxPooling1D", GlobalPooling},
      {"GlobalMaxPooling2D", GlobalPooling},
      {"GlobalMaxPooling3D", GlobalPooling},
  };
}

}  // namespace onnx_resume::keras
