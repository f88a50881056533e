// Products, windows, normalization, activations, losses and noise.
#include <algorithm>

#include "converters/graph/batch_checks.h"
#include "converters/graph/tensorflow_kernels.h"
#include "converters/tensorflow/operators.h"

namespace onnx_resume::tf1 {
namespace {

using Call = const OperatorCall&;

bool HasChannelsFirst(Call c) { return c.node.Get<std::string>("data_format").starts_with("NC"); }

Value Images(Call c, size_t index = 0) {
  if (c.x(index).rank() < 3) Refuse(Corrupt("its input has too few axes."));
  return HasChannelsFirst(c) ? c.x(index) : MoveAxis(c.x(index), -1, 1);
}
Flow FromImages(Call c, Value y) { return {HasChannelsFirst(c) ? y : MoveAxis(y, 1, -1)}; }

// Of a list with a number for each axis, or `width` of them.
template <typename List>
List SpatialPart(Call c, const List& all, int64_t rank, int64_t width = 1) {
  if (std::ssize(all) != rank * width) Refuse(Corrupt("its window does not fit its input."));
  const int64_t first = HasChannelsFirst(c) ? 2 : 1;
  return {all.begin() + first * width, all.begin() + (first + rank - 2) * width};
}

Window WindowOfNode(Call c, const Ints& size, const Dims& extents) {
  const int64_t rank = std::ssize(extents) + 2;
  const auto per_axis = [&](const char* key) {
    const Ints all = c.node.Get<Ints>(key, Ints(rank, 1));
    const Ints spatial = SpatialPart(c, all, rank);
    if (std::ranges::min(all) < 1 || std::ranges::max(all) > INT32_MAX || ElementCount(spatial) != ElementCount(all))
      Refuse(Unsupported("its '", key, "' spans rows or channels."));
    return spatial;
  };
  Window window{size.empty() ? per_axis("ksize") : size, per_axis("strides"), per_axis("dilations"),
                Dims(extents.size(), 0), Dims(extents.size(), 0)};
  const auto padding = c.node.Get<std::string>("padding");
  if (padding == "SAME") window.PadSame(extents);
  const Ints pads = padding == "EXPLICIT" ? SpatialPart(c, c.node.Get<Ints>("explicit_paddings"), rank, 2) : Ints();
  for (size_t i = 0; i < pads.size(); ++i) (i % 2 == 0 ? window.before : window.after)[i / 2] = pads[i];
  return window;
}

Ints KernelSize(Value kernel, Value images) {
  const Shape shape = kernel.shape();
  if (kernel.rank() != images.rank() || !IsStatic(shape) || ElementCount(shape) == 0)
    Refuse(Unsupported("its kernel has no fixed shape that fits."));
  return {shape.begin(), shape.end() - 2};
}

Flows Convolution(Call c) {
  const Value x = Images(c);
  Window window = WindowOfNode(c, KernelSize(c.x(1), x), DimsOf(x, 2, x.rank()));
  if (c.node.op == "DepthwiseConv2dNative") return {FromImages(c, ConvolveDepthwise(x, c.x(1), window))};
  window.groups = std::max<int64_t>(x.shape()[1] / c.x(1).shape().end()[-2], 1);
  return {FromImages(c, Convolve(x, KernelOutputsFirst(c.x(1)), window))};
}

Flows TransposedConvolution(Call c) {
  const Value y = Images(c, 2);
  const Dims extents = SpatialPart(c, c.Extents(0), y.rank());
  const Window window = WindowOfNode(c, KernelSize(c.x(1), y), extents);
  return {FromImages(c, ConvolveTransposed(y, KernelOutputsFirst(c.x(1)), window, extents))};
}

Flows Pooling(Call c) {
  const Value x = Images(c);
  return {
      FromImages(c, PoolWithoutPadding(x, WindowOfNode(c, {}, DimsOf(x, 2, x.rank())), c.node.op.starts_with("Avg")))};
}

Flows MatrixProduct(Call c) {
  const auto operand = [&](size_t index, const char* transposes, const char* adjoins) {
    return c.node.Int(transposes) + c.node.Int(adjoins) != 0 ? MoveAxis(c.x(index), -1, -2) : c.x(index);
  };
  return {{MatMul(operand(0, "transpose_a", "adj_x"), operand(1, "transpose_b", "adj_y"))}};
}

// Its other outputs are the batch's mean and unbiased variance, or their moving averages.
Flows FusedBatchNorm(Call c) {
  const Value x = Images(c);
  const double epsilon = c.node.Get("epsilon", 1e-4F);
  const bool trains = c.node.Int("is_training", 1) != 0;
  const Moments moments = trains ? ChannelMoments(x) : Moments{c.x(3), c.x(4)};
  const Flow y = FromImages(c, NormalizeChannels(x, moments, c.x(1), c.x(2), epsilon));
  if (!trains) return {y, {moments.mean}, {moments.variance}};
  const Value count = ScalarOf(c.network.builder, DimOf(x, 0) * Product(DimsOf(x, 2, x.rank())), DType::kFloat32);
  const Value variance = moments.variance * (count / Max(count - 1, 1));
  const double share = c.node.Get("exponential_avg_factor", 1.0F);
  const auto moved = [&](size_t index, Value sample) {
    return Flow{StopGradient(share == 1 ? sample : c.x(index) * (1 - share) + sample * share)};
  };
  return {y, moved(3, moments.mean), moved(4, variance)};
}

Flows LocalResponse(Call c) {
  const int64_t size = 2 * std::clamp<int64_t>(c.node.Int("depth_radius", 5), 0, INT32_MAX) + 1;
  const Attributes attributes = {{"size", size},
                                 {"alpha", c.node.Get("alpha", 1.0F) * static_cast<float>(size)},
                                 {"beta", c.node.Get("beta", 0.5F)},
                                 {"bias", c.node.Get("bias", 1.0F)}};
  return {FromImages(c, Emit("LRN", {Images(c)}, attributes))};
}

Flows SparseCrossEntropy(Call c) {
  if (c.training) RequireInRange(c.x(1), {"a class", DimOf(c.x(), 1)}, c.network, c.run);
  const Value picked = Emit("GatherElements", {LogSoftmax(c.x()), Unsqueeze(c.x(1), {1})}, {{"axis", int64_t{1}}});
  return {{-Squeeze(picked, {1})}};
}

Flows Draw(Call c) {
  const bool is_uniform = c.node.op == "RandomUniform";
  if (c.training) return {{is_uniform ? c.network.noise.Uniform(c.Extents(0)) : c.network.noise.Normal(c.Extents(0))}};
  return {{Emit(is_uniform ? "RandomUniformLike" : "RandomNormalLike", {Full(c.network.builder, c.Extents(0), 0)})}};
}

// TensorFlow gives no gradient at 0 or 6 themselves.
Flows Relu6(Call c) { return {{Where(Less(c.x(), 6), Relu(c.x()), 6)}}; }

Flows LeakyRelu(Call c) { return {{Where(Greater(c.x(), 0), c.x(), c.x() * double{c.node.Get("alpha", 0.2F)})}}; }

Flows AsInOnnx(Call c) { return {{Emit(c.node.op, {c.x()})}}; }

}  // namespace

std::vector<OperatorEntry> LayerOperators() {
  return {
      {"AvgPool", Pooling},
      {"AvgPool3D", Pooling},
      {"BatchMatMul", MatrixProduct},
      {"BatchMatMulV2", MatrixProduct},
      {"BiasAdd",
       [](Call c) { return Flows{{c.x() + (HasChannelsFirst(c) ? PerChannel(c.x(1), c.x().rank()) : c.x(1))}}; }},
      {"Conv2D", Convolution},
      {"Conv2DBackpropInput", TransposedConvolution},
      {"Conv3D", Convolution},
      {"DepthwiseConv2dNative", Convolution},
      {"Elu", AsInOnnx},
      {"Erf", AsInOnnx},
      {"FusedBatchNorm", FusedBatchNorm},
      {"FusedBatchNormV2", FusedBatchNorm},
      {"FusedBatchNormV3", FusedBatchNorm},
      {"L2Loss", [](Call c) { return Flows{{Sum(Square(c.x())) / 2}}; }},
      {"LRN", LocalResponse},
      {"LeakyRelu", LeakyRelu},
      {"LogSoftmax", AsInOnnx},
      {"MatMul", MatrixProduct},
      {"MaxPool", Pooling},
      {"MaxPool3D", Pooling},
      {"RandomStandardNormal", Draw},
      {"RandomUniform", Draw},
      {"Relu", AsInOnnx},
      {"Relu6", Relu6},
      {"Selu", AsInOnnx},
      {"Sigmoid", AsInOnnx},
      {"Sign", AsInOnnx},
      {"Sin", AsInOnnx},
      {"Softmax", AsInOnnx},
      {"SoftmaxCrossEntropyWithLogits", [](Call c) { return Flows{{FusedCrossEntropy(c.x(), c.x(1), 1)}}; }},
      {"Softplus", AsInOnnx},
      {"Softsign", AsInOnnx},
      {"SparseSoftmaxCrossEntropyWithLogits", SparseCrossEntropy},
      {"Tanh", AsInOnnx},
  };
}

}  // namespace onnx_resume::tf1
