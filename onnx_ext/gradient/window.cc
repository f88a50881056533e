// Convolutions and pooling.
#include "onnx_ext/graph/window.h"

#include <bit>

#include "base/refusal.h"
#include "onnx_ext/gradient/rules.h"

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

// For each of the `taps` and then each place of the window, the position in the flattened spatial axes of `padded`.
Value Positions(GraphBuilder& builder, const Dims& padded, const Dims& places, const Window& window, const Ints& taps) {
  const auto rank = std::ssize(padded);
  Value positions = builder.Constant(0, DType::kInt64);
  for (const bool over_taps : {true, false}) {
    for (int64_t axis = 0; axis < rank; ++axis) {
      const Dim step =
          Product({padded.begin() + axis + 1, padded.end()}) * (over_taps ? window.dilations : window.strides)[axis];
      positions = Unsqueeze(positions, {-1}) + Iota(builder, over_taps ? taps[axis] : places[axis]) * step.In(builder);
    }
  }
  return ReshapeTo(positions, {Product(places) * ElementCount(taps)});
}

Value BatchLast(Value x) {
  const Dims each = DimsOf(x, 1, x.rank());
  return ReshapeTo(Transpose(ReshapeTo(x, {DimOf(x, 0), Product(each)}), {1, 0}), Join(each, {DimOf(x, 0)}));
}

// One matrix product of `narrow` with what each tap of the kernel saw. With the batch as the last axis, gathering that
// copies whole rows. A convolution over swapped axes would say the same, and takes three times as long.
Value KernelGradient(Value wide, Value narrow, const Window& window) {
  // Beyond this many elements for each sample, the taps are gathered one slice of the kernel at a time.
  constexpr int64_t kMostGathered = int64_t{1} << 20;
  GraphBuilder& builder = BuilderOf(wide);
  const Dims places = Spatial(narrow);
  Dims padded;
  Dims after;
  for (size_t axis = 0; axis < places.size(); ++axis) {
    padded.push_back((places[axis] - 1) * window.strides[axis] + window.Reach(axis));
    after.push_back(padded[axis] - window.before[axis] - Spatial(wide)[axis]);
  }
  const Dim batch = DimOf(wide, 0);
  const Dim channels = DimOf(wide, 1);
  const Dim length = Product(places) * batch;
  // Padding copies longer runs with the batch last.
  const Value images = ReshapeTo(Pad(BatchLast(wide), 1, window.before, after), {channels, Product(padded), batch});
  const Value rows = ReshapeTo(BatchLast(narrow), {window.groups, DimOf(narrow, 1) / window.groups, length});

  const Dim gathered = Product(places) * channels * ElementCount(window.size);
  Ints taps = window.size;
  if (!gathered.known() || gathered.number() > kMostGathered) taps[0] = 1;
  const Value positions = Positions(builder, padded, places, window, taps);
  Values slices;
  for (int64_t first = 0; first < window.size[0]; first += taps[0]) {
    const Dim shift = Product({padded.begin() + 1, padded.end()}) * (first * window.dilations[0]);
    const Value seen = ReshapeTo(Emit("Gather", {images, positions + shift.In(builder)}, {{"axis", 1}}),
                                 {window.groups, channels / window.groups * ElementCount(taps), length});
    const Value product = window.groups > 1 ? MatMul(rows, Transpose(seen, {0, 2, 1}))
                                            : Emit("Gemm", {Squeeze(rows, {0}), Squeeze(seen, {0})}, {{"transB", 1}});
    slices.push_back(
        ReshapeTo(product, Join({DimOf(narrow, 1), channels / window.groups}, {taps.begin(), taps.end()})));
  }
  return Concat(slices, 2);
}

// On large images, runtimes do a convolution with the mirrored kernel faster than a transposed one. Where their size
// is open, a small kernel is the sign of large images.
Value InputGradient(Value narrow, Value kernel, const Window& window, const Dims& extents) {
  constexpr int64_t kLeastPlaces = 400;
  constexpr int64_t kMostKernelElements = 1 << 18;
  const Dim places = Product(extents);
  if (window.groups > 1 || ElementCount(window.strides) > 1 || !IsStatic(kernel.shape()) ||
      (places.known() ? places.number() < kLeastPlaces : ElementCount(kernel.shape()) > kMostKernelElements))
    return ConvolveTransposed(narrow, kernel, window, extents);
  Window back = window;
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    back.before[axis] = Dim(window.Reach(axis) - 1) - window.before[axis];
    back.after[axis] = Dim(window.Reach(axis) - 1) - window.after[axis];
    if (window.size[axis] > 1) kernel = Reverse(kernel, static_cast<int64_t>(axis) + 2);
  }
  return Convolve(narrow, MoveAxis(kernel, 1, 0), back);
}

Value BiasGradient(B b) {
  Ints axes = AxisRange(1, b.g.rank());
  axes[0] = 0;
  return Sum(b.g, axes);
}

Value WithShortcut(B b, Value gradient, const char* kernel, const Values& inputs, const Window& window) {
  if (const Value faster = WindowKernel(kernel, inputs, window, b.x)) b.builder().SetShortcut(gradient, faster);
  return gradient;
}

Value ConvGradient(B b) {
  if (b.input == 2) return BiasGradient(b);
  const Window window = WindowOf(b, b.In(0));
  if (b.input == 1)
    return WithShortcut(b, KernelGradient(b.In(0), b.g, window), "ConvolutionKernelGradient", {b.In(0), b.g}, window);
  const Values inputs = {b.g, b.In(1), Pack(b.builder(), DimsOf(b.x))};
  return WithShortcut(b, InputGradient(b.g, b.In(1), window, Spatial(b.x)), "ConvolutionInputGradient", inputs, window);
}

Value ConvTransposeGradient(B b) {
  if (b.input == 2) return BiasGradient(b);
  Window window = WindowOf(b, b.y);
  // An output_padding of a stride or more would add positions.
  const Ints extra = b.node.Get("output_padding", Ints(window.size.size(), 0));
  for (size_t axis = 0; axis < extra.size(); ++axis) {
    if (extra[axis] >= window.strides[axis]) window.after[axis] = window.after[axis] - extra[axis];
  }
  if (b.input == 0) return Convolve(b.g, b.In(1), window);
  return WithShortcut(b, KernelGradient(b.g, b.In(0), window), "ConvolutionKernelGradient", {b.g, b.In(0)}, window);
}

Value UnpooledByIndices(B b) {
  Node with_indices{.op = "MaxPool", .outputs = {"", ""}, .attributes = b.node.attributes};
  with_indices.attributes.erase("storage_order");
  const Value indices = b.builder().Add(with_indices, {b.x})[1];
  const Dims flat = {Product(DimsOf(b.y))};
  return ReshapeTo(ScatterAdd(ReshapeTo(b.g, flat), 0, ReshapeTo(indices, flat), Product(DimsOf(b.x))), DimsOf(b.x));
}

// Runtimes are slow to find and scatter indices. Where the windows are tiles of the input, comparisons find the first
// maximum of each. Nothing for other windows.
Value UnpooledByComparison(B b, const Window& window) {
  GraphBuilder& builder = b.builder();
  const Dims extents = Spatial(b.x);
  const Dims places = Spatial(b.y);
  if (b.x.dtype() != DType::kFloat32 || window.size != window.strides || ElementCount(window.dilations) != 1 ||
      !AllKnown(extents) || !AllKnown(places) || !AllKnown(window.before) || extents.size() != 2)
    return {};
  Dims spare;
  Dims cropped;
  Value priority = builder.Constant(0, DType::kInt64);
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    const int64_t size = window.size[axis];
    const int64_t covered = places[axis].number() * size;
    if (window.before[axis].number() != 0 || covered > extents[axis].number() || covered == 0) return {};
    spare.push_back(extents[axis] - covered);
    cropped.push_back(Dim(covered) - extents[axis]);
    priority =
        Unsqueeze(priority * static_cast<double>(size), {-1}) + Mod(Iota(builder, covered), static_cast<double>(size));
  }
  priority = static_cast<double>(ElementCount(window.size)) - ToFloat(priority);

  // The first of these two ways to repeat is the faster one, and is safe from rounding only for powers of two.
  const Attributes nearest =
      std::has_single_bit(static_cast<uint64_t>(ElementCount(window.size)))
          ? Attributes{{"coordinate_transformation_mode", "asymmetric"}, {"nearest_mode", "floor"}}
          : Attributes();
  const Value scales =
      builder.Constant(Tensor::FromInts({4}, Ints{1, 1, window.size[0], window.size[1]}).Cast(DType::kFloat32).Owned());
  const auto repeated = [&](Value pooled) { return Emit("Resize", {pooled, {}, scales}, nearest); };
  const Dims none(extents.size(), 0);
  const Value claims = ToFloat(Equal(Pad(b.x, 2, none, cropped), repeated(b.y))) * priority;
  const Value winners = Emit("MaxPool", {claims}, {{"kernel_shape", window.size}, {"strides", window.size}});
  return Pad(ToFloat(Equal(repeated(winners), priority)) * repeated(b.g), 2, none, spare);
}

Value MaxPoolGradient(B b) {
  const Window window = WindowOf(b, b.x);
  const Value compared = UnpooledByComparison(b, window);
  return WithShortcut(b, compared ? compared : UnpooledByIndices(b), "MaxPoolGradient", {b.x, b.g}, window);
}

// What an element counts in the mean of each place. Pooling ones gives the share of each window's divisor that lies in
// the input, and summing ones gives that number.
Value ShareInMean(B b, const Window& window, Value kernel) {
  const Dims pads = window.Pads();
  const bool is_unpadded = AllKnown(pads) && Numbers(pads) == Ints(pads.size(), 0);
  if (is_unpadded || (b.node.Int("count_include_pad") != 0 && b.node.Int("ceil_mode") == 0))
    return b.builder().Constant(1 / static_cast<double>(ElementCount(window.size)), b.x.dtype());
  const Value ones = Full(b.builder(), Join({1, 1}, Spatial(b.x)), 1, b.x.dtype());
  return Emit("AveragePool", {ones}, b.node.attributes) / Convolve(ones, kernel, window);
}

// The trainer's convolution of each channel by itself does both directions.
void PoolByConvolution(B b, Window window, Value share, Value gradient) {
  GraphBuilder& builder = b.builder();
  window.groups = b.x.shape()[1];
  if (window.groups < 1) return;
  const Value ones = Full(builder, Join({window.groups, 1}, {window.size.begin(), window.size.end()}), 1, b.x.dtype());
  const Value sums = WindowKernel("Convolution", {b.x, ones}, window, b.y);
  if (!sums) return;
  const Value means = sums * share;
  builder.SetType(means, builder.TypeOf(b.y));
  builder.SetShortcut(b.y, means);
  WithShortcut(b, gradient, "ConvolutionInputGradient", {b.g * share, ones, Pack(builder, DimsOf(b.x))}, window);
}

Value AveragePoolGradient(B b) {
  GraphBuilder& builder = b.builder();
  const Window given = WindowOf(b, b.x);
  Window window = given;
  for (size_t axis = 0; axis < window.size.size(); ++axis) {
    const auto spatial = static_cast<int64_t>(axis) + 2;
    window.after[axis] = (DimOf(b.y, spatial) - 1) * window.strides[axis] + window.Reach(axis) - window.before[axis] -
                         DimOf(b.x, spatial);
  }
  const Value kernel = Full(builder, Join({1, 1}, Dims(window.size.begin(), window.size.end())), 1, b.x.dtype());
  const bool is_ceiled = b.node.Int("ceil_mode") != 0;
  const Value share = ShareInMean(b, is_ceiled ? window : given, kernel);
  const Value planes = ReshapeTo(b.g * share, Join({Product(DimsOf(b.y, 0, 2)), 1}, Spatial(b.y)));
  const Value gradient = ReshapeTo(ConvolveTransposed(planes, kernel, window, Spatial(b.x)), DimsOf(b.x));
  if (!is_ceiled) PoolByConvolution(b, given, share, gradient);
  return gradient;
}

}  // namespace

std::vector<GradientRule> WindowGradients() {
  return {{"AveragePool", AveragePoolGradient},
          {"Conv", ConvGradient},
          {"ConvTranspose", ConvTransposeGradient},
          {"MaxPool", MaxPoolGradient}};
}

}  // namespace onnx_resume
