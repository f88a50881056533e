// Convolutions and pooling.
#include "converters/torch/aten/call.h"

namespace onnx_resume::torch::aten {
namespace {

// From a name such as max_pool2d.
int64_t SpatialRank(C c) { return c.op().at(c.op().find_first_of("123")) - '0'; }

// The batch axis may be left out.
Values Batched(C c, int64_t spatial, absl::FunctionRef<Values(Value)> apply) {
  const Ints added(c.x().rank() == spatial + 1, 0);
  Values results = apply(Unsqueeze(c.x(), added));
  for (Value& result : results) result = Squeeze(result, added);
  return results;
}

Ints Twice(Ints pads) {
  const Ints copy = pads;
  pads.insert(pads.end(), copy.begin(), copy.end());
  return pads;
}

Results Convolution(C c) {
  const Value kernel = c.Tensor("weight");
  const int64_t spatial = kernel.rank() - 2;
  const bool is_transposed = c.Flag("transposed", c.op().starts_with("conv_transpose"));
  const Ints dilations = c.IntList("dilation", spatial, 1);
  const std::string named = c.Text("padding");
  Ints pads = named.empty() ? Twice(c.IntList("padding", spatial, 0)) : Ints(2 * spatial, 0);
  for (int64_t axis = 0; named == "same" && axis < spatial; ++axis) {
    const int64_t total = dilations.at(axis) * (kernel.shape()[2 + axis] - 1);
    pads[axis] = total / 2;
    pads[spatial + axis] = total - total / 2;
  }
  Attributes attributes = {{"strides", c.IntList("stride", spatial, 1)},
                           {"dilations", dilations},
                           {"pads", pads},
                           {"group", c.Int("groups", 1)}};
  if (const Shape shape = kernel.shape(); IsStatic(shape))
    attributes["kernel_shape"] = Ints(shape.begin() + 2, shape.end());
  if (const Ints extra = c.IntList("output_padding", spatial, 0); is_transposed) attributes["output_padding"] = extra;
  return Batched(c, spatial, [&](Value x) {
    const Values inputs = c.Has("bias") ? Values{x, kernel, c.Tensor("bias")} : Values{x, kernel};
    return Values{Emit(is_transposed ? "ConvTranspose" : "Conv", inputs, attributes)};
  });
}

Attributes PoolWindow(C c) {
  const int64_t spatial = SpatialRank(c);
  const Ints size = c.IntList("kernel_size", spatial);
  const Ints strides = c.IntList("stride", spatial);
  return {{"kernel_shape", size},
          {"strides", strides.empty() ? size : strides},
          {"pads", Twice(c.IntList("padding", spatial, 0))},
          {"ceil_mode", c.Int("ceil_mode")}};
}

// Along one axis, the window of each result begins and ends at these places.
std::pair<Value, Value> AdaptiveWindows(Value x, int64_t axis, Dim count) {
  GraphBuilder& builder = BuilderOf(x);
  const Value extent = DimOf(x, axis).In(builder);
  const Value results = count.In(builder);
  const Value numbers = Unsqueeze(Iota(builder, count), {1});
  return {numbers * extent / results, ((numbers + 1) * extent + results - 1) / results};
}

// The last axis goes first, so that the first of equal maxima is that in row-major order.
Value Adaptive(Value x, const Dims& counts, bool takes_maximum) {
  GraphBuilder& builder = BuilderOf(x);
  const int64_t first = x.rank() - std::ssize(counts);
  if (!takes_maximum && AllKnown(counts) && ElementCount(Numbers(counts)) == 1) {
    return first == 2 ? Emit("GlobalAveragePool", {x}) : Mean(x, AxisRange(first, x.rank()), /*keep_axes=*/true);
  }
  for (int64_t axis = x.rank() - 1; axis >= first; --axis) {
    const Dim count = counts[axis - first];
    const Dim extent = DimOf(x, axis);
    if (count.known() && extent.known() && count.number() == extent.number()) continue;
    const auto [begin, end] = AdaptiveWindows(x, axis, count);
    if (takes_maximum) {
      const Value places = Min(begin + Iota(builder, (extent + count - 1) / count + 1), end - 1);
      x = Squeeze(FirstExtreme(Gather(x, axis, places), axis + 1)[0], {axis + 1});
    } else {
      const Value places = Iota(builder, extent);
      const Value shares = ToFloat(And(LessOrEqual(begin, places), Less(places, end))) / ToFloat(end - begin);
      x = MoveAxis(MatMul(MoveAxis(x, axis, -1), Transpose(shares, {1, 0})), -1, axis);
    }
  }
  return x;
}

Results MaxPool(C c) {
  const int64_t spatial = SpatialRank(c);
  Node node{.op = "MaxPool", .outputs = Strings(c.output_count()), .attributes = PoolWindow(c)};
  node.attributes["dilations"] = c.IntList("dilation", spatial, 1);
  return Batched(c, spatial, [&](Value x) {
    Values results = c.builder.Add(node, {x});
    // PyTorch counts within a channel.
    if (results.size() > 1) results[1] = Mod(results[1], Product(DimsOf(x, 2, x.rank())).In(c.builder));
    return results;
  });
}

Results AveragePool(C c) {
  const int64_t spatial = SpatialRank(c);
  Attributes attributes = PoolWindow(c);
  attributes["count_include_pad"] = c.Int("count_include_pad", 1);
  double factor = 1;
  if (c.Has("divisor_override") && !c.Flag("ceil_mode")) {
    attributes["count_include_pad"] = 1;
    factor = static_cast<double>(ElementCount(c.IntList("kernel_size", spatial))) / c.Number("divisor_override", 1);
  }
  return Batched(c, spatial, [&](Value x) { return Values{Emit("AveragePool", {x}, attributes) * factor}; });
}

Value AdaptivePool(C c) {
  Dims counts = c.Extents("output_size");
  counts.resize(SpatialRank(c), counts.at(0));
  return Adaptive(c.x(), counts, c.op().find("max") != std::string::npos);
}

}  // namespace

Operators WindowOperators() {
  return {
      {"convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d", Convolution},
      {"max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices",
       MaxPool},
      {"avg_pool1d avg_pool2d avg_pool3d", AveragePool},
      {"adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d "
       "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d",
       AdaptivePool},
  };
}

}  // namespace onnx_resume::torch::aten
