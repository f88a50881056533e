#include "onnx_ext/expansion/expansions.h"

#include <algorithm>

#include "onnx_ext/expansion/corrections.h"
#include "onnx_ext/gradient/rules.h"

namespace onnx_resume {
namespace {

Values BatchNormalization(const Node& node, const Values& inputs) {
  const Moments stored{inputs.at(3), inputs.at(4)};
  const Moments used = node.Int("training_mode") != 0 ? ChannelMoments(inputs[0]) : stored;
  const double momentum = node.Get("momentum", 0.9F);
  return {NormalizeChannels(inputs[0], used, inputs[1], inputs[2], node.Get("epsilon", 1e-5F)),
          stored.mean * momentum + used.mean * (1 - momentum),
          stored.variance * momentum + used.variance * (1 - momentum)};
}

Values InstanceNormalization(const Node& node, const Values& inputs) {
  const int64_t rank = inputs.at(0).rank();
  const Value centered = inputs[0] - Mean(inputs[0], AxisRange(2, rank), /*keep_axes=*/true);
  const Value deviation =
      Sqrt(Mean(Square(centered), AxisRange(2, rank), /*keep_axes=*/true) + node.Get("epsilon", 1e-5F));
  return {centered * (PerChannel(inputs.at(1), rank) / deviation) + PerChannel(inputs.at(2), rank)};
}

Values MeanVarianceNormalization(const Node& node, const Values& inputs) {
  const Ints axes = node.Get("axes", Ints{0, 2, 3});
  const Value centered = inputs.at(0) - Mean(inputs[0], axes, /*keep_axes=*/true);
  return {centered / (Reduce("ReduceL2", centered, axes, /*keep_axes=*/true) /
                          Sqrt(Sum(FullLike(centered, 1), axes, /*keep_axes=*/true)) +
                      1e-9)};
}

Values LpNormalization(const Node& node, const Values& inputs) {
  const Value norm =
      Reduce(node.Int("p", 2) == 1 ? "ReduceL1" : "ReduceL2", inputs.at(0), {node.Int("axis", -1)}, /*keep_axes=*/true);
  return {inputs[0] / Where(Equal(norm, 0), 1, norm)};
}

Values LocalResponseNormalization(const Node& node, const Values& inputs) {
  const Value x = inputs.at(0);
  const int64_t size = node.Int("size");
  const Value planes = ReshapeTo(Square(x), {DimOf(x, 0), 1, DimOf(x, 1), Product(DimsOf(x, 2, x.rank()))});
  const Value mean =
      Emit("AveragePool", {planes},
           {{"kernel_shape", Ints{size, 1}}, {"pads", Ints{(size - 1) / 2, 0, size / 2, 0}}, {"count_include_pad", 1}});
  const Value scale = ReshapeTo(mean, DimsOf(x)) * node.Get("alpha", 1e-4F) + node.Get("bias", 1.0F);
  return {x / Pow(scale, node.Get("beta", 0.75F))};
}

// The p-th root, with the gradient 0 at 0.
Value Root(Value sum, double p) { return Where(Equal(sum, 0), 0, Pow(Where(Equal(sum, 0), 1, sum), 1 / p)); }

Values LpPool(const Node& node, const Values& inputs) {
  const auto p = static_cast<double>(node.Int("p", 2));
  const Value powers = Pow(Abs(inputs.at(0)), p);
  if (node.op == "GlobalLpPool") return {Root(Sum(powers, AxisRange(2, powers.rank()), /*keep_axes=*/true), p)};
  Attributes attributes = WithPlainPads(node, powers).attributes;
  if (attributes.contains("ceil_mode") && node.Int("ceil_mode") != 0)
    Refuse(Unsupported("it has ceil_mode, and its input has no fixed size. Pad the input instead."));
  for (const char* key : {"p", "ceil_mode"}) attributes.erase(key);
  const auto size = node.Get<Ints>("kernel_shape");
  const Value planes = ReshapeTo(powers, Join({Product(DimsOf(powers, 0, 2)), 1}, DimsOf(powers, 2, powers.rank())));
  const Value ones = Full(BuilderOf(powers), Join({1, 1}, {size.begin(), size.end()}), 1, powers.dtype());
  const Value sums = Emit("Conv", {planes, ones}, attributes);
  return {Root(ReshapeTo(sums, Join(DimsOf(powers, 0, 2), DimsOf(sums, 2, sums.rank()))), p)};
}

// ONNX's own function takes the variance as a difference of two means, which loses digits.
Values LayerNormalization(const Node& node, const Values& inputs) {
  const Value x = inputs.at(0);
  const Ints axes = AxisRange(Axis(node.Int("axis", -1), x.rank()), x.rank());
  const Value mean = Mean(x, axes, /*keep_axes=*/true);
  const Value inverse_deviation =
      1 / Sqrt(Mean(Square(x - mean), axes, /*keep_axes=*/true) + node.Get("epsilon", 1e-5F));
  const Value scaled = (x - mean) * inverse_deviation * inputs.at(1);
  return {inputs.size() > 2 && inputs[2] ? scaled + inputs[2] : scaled, mean, inverse_deviation};
}

// 0 to the extent of `axis`, shaped to broadcast over x.
Value PlacesAlong(Value x, int64_t axis) {
  return Unsqueeze(Iota(BuilderOf(x), DimOf(x, axis)), AxisRange(1, x.rank() - axis));
}

Values Hardmax(const Node& node, const Values& inputs) {
  const Value x = inputs.at(0);
  const int64_t axis = Axis(node.Int("axis", -1), x.rank());
  return {Cast(Equal(Emit("ArgMax", {x}, {{"axis", axis}}), PlacesAlong(x, axis)), x.dtype())};
}

Values ReverseSequence(const Node& node, const Values& inputs) {
  const Value x = inputs.at(0);
  const int64_t time = Axis(node.Int("time_axis", 0), x.rank());
  const Value lengths = Unsqueeze(inputs.at(1), AxisRange(1, x.rank() - Axis(node.Int("batch_axis", 1), x.rank())));
  const Value places = PlacesAlong(x, time);
  const Value sources = Where(Less(places, lengths), lengths - 1 - places, places);
  return {Emit("GatherElements", {x, ExpandTo(sources, DimsOf(x))}, {{"axis", time}})};
}

Values Shrink(const Node& node, const Values& inputs) {
  const Value x = inputs.at(0);
  return {Where(Greater(Abs(x), node.Get("lambd", 0.5F)), x - Sign(x) * node.Get("bias", 0.0F), 0)};
}

Values SpaceToDepth(const Node& node, const Values& inputs) {
  const Value x = inputs.at(0);
  const int64_t block = node.Int("blocksize");
  if (block < 1 || node.attributes.size() > 1) Refuse(Unsupported("it needs a blocksize, and nothing else."));
  const Dims places = {DimOf(x, 2) / block, DimOf(x, 3) / block};
  const Value split = ReshapeTo(x, Join(DimsOf(x, 0, 2), {places[0], block, places[1], block}));
  return {ReshapeTo(Transpose(split, {0, 3, 5, 1, 2, 4}), Join({DimOf(x, 0), DimOf(x, 1) * (block * block)}, places))};
}

Values Compress(const Node& node, const Values& inputs) {
  const Value x =
      node.attributes.contains("axis") ? inputs.at(0) : ReshapeTo(inputs.at(0), {Product(DimsOf(inputs[0]))});
  return {Emit("Gather", {x, Squeeze(Emit("NonZero", {inputs.at(1)}), {0})}, {{"axis", node.Int("axis")}})};
}

Values MaxUnpool(const Node& node, const Values& inputs) {
  const Value x = inputs.at(0);
  const auto size = node.Get<Ints>("kernel_shape");
  const Ints strides = node.Get("strides", Ints(size.size(), 1));
  const Ints pads = node.Get("pads", Ints(2 * size.size(), 0));
  if (std::ssize(size) != x.rank() - 2 || strides.size() != size.size() || pads.size() != 2 * size.size())
    Refuse(Invalid("its kernel_shape, strides and pads do not fit its input."));
  Dims dims = DimsOf(x, 0, 2);
  for (size_t i = 0; i < size.size(); ++i)
    dims.push_back((DimOf(x, std::ssize(dims)) - 1) * strides[i] + (size[i] - pads[i] - pads[size.size() + i]));
  if (inputs.size() > 2 && inputs[2]) {
    // The indices then count in that shape, as PyTorch's exporter and ONNX Runtime have it.
    const Tensor* known = BuilderOf(x).ConstantOf(inputs[2]);
    for (int64_t axis = 0; axis < x.rank(); ++axis)
      dims[axis] = known ? Dim(known->ToInts().at(axis)) : Dim(Slice(inputs[2], 0, axis, axis + 1));
  }
  const Dims flat = {Product(DimsOf(x))};
  const Value zeros = Full(BuilderOf(x), {Product(dims)}, 0, x.dtype());
  return {ReshapeTo(Emit("ScatterElements", {zeros, ReshapeTo(inputs.at(1), flat), ReshapeTo(x, flat)}), dims)};
}

// ONNX's own function fails ONNX's shape inference.
Values AffineGrid(const Node& node, const Values& inputs) {
  const Value theta = inputs.at(0);
  const int64_t rank = inputs.at(1).shape().at(0) - 2;
  const auto column = [&](int64_t index) { return Unsqueeze(Take(theta, 2, index), AxisRange(1, rank + 1)); };
  Value grid = column(rank);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const Dim extent(Slice(inputs[1], 0, 2 + axis, 3 + axis));
    const Value count = ScalarOf(BuilderOf(theta), extent, theta.dtype());
    const Value centered = Cast(Iota(BuilderOf(theta), extent), theta.dtype()) * 2 + 1 - count;
    grid = grid + Unsqueeze(centered / Max(count - static_cast<double>(node.Int("align_corners")), 1),
                            AxisRange(1, rank - axis + 1)) *
                      column(rank - 1 - axis);
  }
  return {grid};
}

// The axes that an N-dimensional index reaches, as one.
struct Rows {
  Value table;
  Value numbers;
};

Rows AsRows(Value data, Value indices, int64_t batch_axes) {
  GraphBuilder& builder = BuilderOf(data);
  const int64_t depth = indices.shape().back();
  if (depth < 0)
    Refuse(Unsupported("the size of the last axis of its indices is unknown. Give it in the model's value_info."));
  const Dims batches = DimsOf(data, 0, batch_axes);
  Value numbers = ReshapeTo(Iota(builder, Product(batches)), Join(batches, Dims(indices.rank() - 1 - batch_axes, 1)));
  for (int64_t i = 0; i < depth; ++i) {
    const Value extent = ScalarOf(builder, DimOf(data, batch_axes + i), DType::kInt64);
    const Value index = Take(indices, -1, i);
    numbers = numbers * extent + Where(Less(index, 0), index + extent, index);
  }
  const int64_t reached = batch_axes + depth;
  return {ReshapeTo(data, Join({Product(DimsOf(data, 0, reached))}, DimsOf(data, reached, data.rank()))), numbers};
}

Values GatherND(const Node& node, const Values& inputs) {
  const auto [table, numbers] = AsRows(inputs.at(0), inputs.at(1), node.Int("batch_dims"));
  return {Emit("Gather", {table, numbers})};
}

Values ScatterND(const Node& node, const Values& inputs) {
  const auto [table, numbers] = AsRows(inputs.at(0), inputs.at(1), 0);
  const Dims dims = Join({Product(DimsOf(numbers))}, DimsOf(table, 1, table.rank()));
  const Value spread = ExpandTo(Unsqueeze(ReshapeTo(numbers, {dims[0]}), AxisRange(1, table.rank())), dims);
  return {ReshapeTo(Emit("ScatterElements", {table, spread, ReshapeTo(inputs.at(2), dims)}, node.attributes),
                    DimsOf(inputs[0]))};
}

}  // namespace

const std::vector<Expansion>& Expansions() {
  static const std::vector<Expansion> expansions = {
      {"AffineGrid", AffineGrid},
      {"Attention", ExpandAttention},
      {"BatchNormalization", BatchNormalization},
      {"Compress", Compress},
      {"GatherND", GatherND},
      {"GlobalLpPool", LpPool},
      {"GridSample", ExpandGridSample},
      {"GRU", ExpandRecurrent},
      {"Hardmax", Hardmax},
      {"InstanceNormalization", InstanceNormalization},
      {"LayerNormalization", LayerNormalization},
      {"LpNormalization", LpNormalization},
      {"LpPool", LpPool},
      {"LRN", LocalResponseNormalization},
      {"LSTM", ExpandRecurrent},
      {"MaxUnpool", MaxUnpool},
      {"MeanVarianceNormalization", MeanVarianceNormalization},
      {"ReverseSequence", ReverseSequence},
      {"RNN", ExpandRecurrent},
      {"ScatterND", ScatterND},
      {"Shrink", Shrink},
      {"SpaceToDepth", SpaceToDepth},
  };
  return expansions;
}

std::vector<std::string_view> DifferentiableOperators() {
  std::vector<std::string_view> names = {
      // ONNX's functions.
      "CastLike", "Celu", "CenterCropPad", "Gelu", "GroupNormalization", "HardSwish", "Mish",
      "NegativeLogLikelihoodLoss", "RMSNormalization", "RotaryEmbedding", "SoftmaxCrossEntropyLoss", "Swish",
      // What lowering rewrites.
      "ConcatFromSequence", "If", "Loop", "SequenceAt", "SequenceConstruct", "SequenceInsert", "SplitToSequence"};
  for (const GradientRule& rule : GradientRules()) names.push_back(rule.name);
  for (const Expansion& expansion : Expansions()) names.push_back(expansion.name);
  std::ranges::sort(names);
  names.erase(std::ranges::unique(names).begin(), names.end());
  return names;
}

}  // namespace onnx_resume
