// Pooling, transposed convolution and resizing.
#include <cfloat>

#include "onnx_ext/graph/window.h"
#include "onnx_ext/lower/portable_forms.h"

namespace onnx_resume::portable {
namespace {

// With `step` - 1 zeros between its items along an axis of a known length.
Value Spread(Value x, int64_t axis, int64_t step) {
  Dims dims = DimsOf(x);
  dims[axis] = dims[axis] * step;
  return Slice(ReshapeTo(Pad(Unsqueeze(x, {axis + 1}), axis + 1, {0}, {step - 1}), dims), axis, 0,
               dims[axis] - (step - 1));
}

bool IsExtent(Value sizes, int64_t index, Dim extent) {
  const BuiltNode* list = MadeBy(sizes, "Concat");
  return list && std::ssize(list->in) == sizes.shape()[0] && list->in[index].Is(extent.In(BuilderOf(sizes)));
}

// Where each element of the result lies among the `from` of the source.
Value Coordinates(const std::string& mode, Value places, Value from, Value to, Value scale) {
  if (mode == "asymmetric") return places / scale;
  if (mode == "align_corners") return places * (from - 1) / Max(to - 1, 1);
  const Value centers = (places + 0.5) / scale - 0.5;
  if (mode == "pytorch_half_pixel") return centers * ToFloat(Greater(to, 1));
  return mode == "half_pixel_symmetric" ? centers + (from - to / scale) * 0.5 : centers;
}

Value CubicWeight(Value d, double a) {
  return Where(Less(d, 1), ((a + 2) * d - (a + 3)) * Square(d) + 1,
               Where(Less(d, 2), (((d - 5) * d + 8) * d - 4) * a, 0));
}

// Of the shape [from, to].
Value ResizingWeights(O o, Dim from, Dim to, Value scale) {
  const auto scalar = [&](Dim extent) { return ScalarOf(o.builder(), extent, DType::kFloat32); };
  const auto numbers = [&](Dim count) { return ToFloat(Iota(o.builder(), count)); };
  if (!scale) scale = scalar(to) / scalar(from);
  const Value coordinates = Coordinates(o.node.Get<std::string>("coordinate_transformation_mode"), numbers(to),
                                        scalar(from), scalar(to), scale);
  // Beyond the ends, the first and the last element repeat.
  const bool antialias = o.node.Int("antialias") != 0;
  const Dim margin = o.node.Int("exclude_outside") != 0 ? 0 : antialias ? from * 2 + 2 : 3;
  const Value sources = numbers(from + margin * 2) - scalar(margin);
  Value distance = Abs(Unsqueeze(sources, {1}) - coordinates);
  if (antialias) distance = distance * Min(scale, 1);
  const Value weights = o.node.Get<std::string>("mode") == "cubic"
                            ? CubicWeight(distance, o.Float("cubic_coeff_a", -0.75F))
                            : Max(1 - distance, 0);
  const Value repeats = ToFloat(Equal(Unsqueeze(numbers(from), {1}), Clamp(sources, 0, scalar(from) - 1)));
  return MatMul(repeats, weights / Sum(weights, {0}));
}

}  // namespace

// The gradient of MaxPool scatters by its indices. Here each window finds its first maximum by comparison.
Value UnpoolWithoutIndices(O o) {
  const Value indices = Unreshaped(o.in.at(1));
  const BuiltNode* pool = MadeBy(indices, "MaxPool");
  if (!pool || o.node.Get<std::string>("reduction") != "add" || o.x.rank() != 1) return {};
  const Value image = pool->in[0];
  std::optional<Window> found = WindowOfPool(*pool, image);
  if (!found) return {};
  Window& window = *found;
  const Dims extents = DimsOf(image, 2, image.rank());
  if (const auto mode = pool->Get<std::string>("auto_pad"); mode.starts_with("SAME"))
    window.PadSame(extents, mode == "SAME_LOWER");
  const Value pooled = Emit("MaxPool", {image}, pool->attributes);
  const Dims places = DimsOf(pooled, 2, pooled.rank());
  const Dims planes = {Product(DimsOf(image, 0, 2)), 1};
  for (size_t axis = 0; axis < places.size(); ++axis)
    window.after[axis] =
        (places[axis] - 1) * window.strides[axis] + window.Reach(axis) - window.before[axis] - extents[axis];

  Value seen = Pad(ReshapeTo(image, Join(planes, extents)), 2, window.before, window.after, -FLT_MAX);
  for (auto axis = std::ssize(places); axis-- > 0;) {
    Values taps;
    for (int64_t first = 0; first < window.Reach(axis); first += window.dilations[axis])
      taps.push_back(
          Slice(seen, axis + 2, first, (places[axis] - 1) * window.strides[axis] + (first + 1), window.strides[axis]));
    seen = Concat(taps, 1);
  }
  const int64_t count = ElementCount(window.size);
  const Value numbers = ToFloat(Iota(o.builder(), count));
  const Value priority = PerChannel(static_cast<double>(count) - numbers, image.rank());
  const Value claims = ToFloat(Equal(seen, ReshapeTo(pooled, Join(planes, places)))) * priority;
  const Value is_first = Equal(Reduce("ReduceMax", claims, {1}, /*keep_axes=*/true), priority);
  const Value routed = Indicator(is_first, o.x) * ReshapeTo(o.in.at(2), Join(planes, places));
  const Value kernel = ReshapeTo(Indicator(Equal(Unsqueeze(numbers, {1}), numbers), o.x),
                                 Join({count, 1}, {window.size.begin(), window.size.end()}));
  return o.x + ReshapeTo(ConvolveTransposed(routed, kernel, window, extents), DimsOf(o.x));
}

// A convolution with a channel for each place within a stride, which are then interleaved. tract's own transposed
// convolution is wrong for some shapes.
Value TransposedAsConvolution(O o) {
  Value kernel = o.in.at(1);
  const int64_t rank = o.x.rank() - 2;
  const Shape shape = kernel.shape();
  const Ints strides = o.node.Get("strides", Ints(rank, 1));
  const Ints pads = o.node.Get("pads", Ints(2 * rank, 0));
  const Ints extra = o.node.Get("output_padding", Ints(rank, 0));
  Window window{{}, Ints(rank, 1), o.node.Get("dilations", Ints(rank, 1)), {}, {}, o.node.Int("group", 1)};
  if (!IsStatic(shape) || o.node.attributes.contains("output_shape") ||
      o.node.Get<std::string>("auto_pad").starts_with("SAME"))
    return {};
  Shape split = {window.groups, shape[0] / window.groups, shape[1]};
  Ints kernel_order = {0, 2};
  Ints result_order = {0};
  Dims before;
  Dims after;
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t stride = strides.at(axis);
    if (stride > 1 && window.dilations.at(axis) > 1) {
      kernel = Spread(kernel, axis + 2, std::exchange(window.dilations[axis], 1));
    }
    const int64_t size = kernel.shape()[axis + 2];
    window.size.push_back((size + stride - 1) / stride);
    kernel = Pad(kernel, axis + 2, {0}, {window.size[axis] * stride - size});
    window.before.emplace_back(window.Reach(axis) - 1);
    split.insert(split.end(), {window.size[axis], stride});
    kernel_order.push_back(4 + 2 * axis);
    result_order.insert(result_order.end(), {1 + rank + axis, 1 + axis});
    before.emplace_back(-pads.at(axis));
    after.emplace_back((size - 1) * window.dilations[axis] + 1 + extra.at(axis) - pads.at(rank + axis) -
                       window.Reach(axis) * stride);
  }
  window.after = window.before;
  for (int64_t axis = 0; axis <= rank; ++axis) kernel_order.push_back(1 + 2 * axis);
  const int64_t channels = window.groups * shape[1];
  kernel = ReshapeTo(Transpose(Reshape(kernel, split), kernel_order),
                     Join({channels * ElementCount(strides), split[1]}, {window.size.begin(), window.size.end()}));
  for (int64_t axis = 0; axis < rank; ++axis) kernel = window.size[axis] > 1 ? Reverse(kernel, axis + 2) : kernel;

  Value result = Convolve(o.x, kernel, window);
  if (ElementCount(strides) > 1) {
    Dims extents = DimsOf(result, 2, rank + 2);
    result = ReshapeTo(result, Join(Join({DimOf(o.x, 0) * channels}, {strides.begin(), strides.end()}), extents));
    for (int64_t axis = 0; axis < rank; ++axis) extents[axis] = extents[axis] * strides[axis];
    result = ReshapeTo(Transpose(result, result_order), Join({DimOf(o.x, 0), channels}, extents));
  }
  result = Pad(result, 2, before, after);
  return o.in.size() > 2 && o.in[2] ? result + PerChannel(o.in[2], rank + 2) : result;
}

// ONNX Runtime's WebGPU provider is wrong for such a number of input channels.
Value WithChannelsInFours(O o) {
  const int64_t channels = o.in.at(1).shape().at(1);
  if (o.node.Int("group", 1) != 1 || channels % 3 != 0 || channels % 4 == 0 || channels <= 3) return {};
  Values inputs = o.in;
  for (const size_t i : {0, 1}) inputs[i] = Pad(inputs[i], 1, {0}, {4 - channels % 4});
  return Emit("Conv", inputs, o.node.attributes);
}

// Runtimes pass over some of its settings without a word.
Value ResizeByProducts(O o) {
  const bool by_sizes = o.in.size() > 3 && o.in[3];
  if (o.node.Get<std::string>("mode", "nearest") == "nearest" || (!by_sizes && !o.Constant(2)) ||
      o.node.Get<std::string>("coordinate_transformation_mode").starts_with("tf_") ||
      o.node.Get<std::string>("keep_aspect_ratio_policy", "stretch") != "stretch")
    return {};
  const Shape result = o.builder().Add(o.node, o.in)[0].shape();
  // As in ONNX Runtime, whatever the scales.
  if (result == o.x.shape()) return o.x;
  Value resized = o.x;
  const Ints axes = o.node.Get("axes", AxisRange(0, o.x.rank()));
  for (int64_t i = 0; i < std::ssize(axes); ++i) {
    const int64_t axis = Axis(axes[i], o.x.rank());
    const double factor = by_sizes ? 0 : o.Constant(2)->ToDoubles().at(i);
    if (by_sizes ? result[axis] == o.x.shape()[axis] || IsExtent(o.in[3], i, DimOf(o.x, axis)) : factor == 1) continue;
    const Dim from = DimOf(o.x, axis);
    const Value scale = by_sizes ? Value() : o.builder().Constant(factor, DType::kFloat32);
    Dim to = result[axis];
    if (result[axis] < 0)
      to = Dim(by_sizes ? Slice(o.in[3], 0, i, i + 1)
                        : Cast(Floor(ToFloat(from.In(o.builder())) * scale), DType::kInt64));
    resized =
        MoveAxis(MatMul(MoveAxis(resized, axis, -1), Cast(ResizingWeights(o, from, to, scale), o.x.dtype())), -1, axis);
  }
  return resized;
}

}  // namespace onnx_resume::portable
