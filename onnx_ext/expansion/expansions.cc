#include "onnx_ext/expansion/expansions.h"

#include <algorithm>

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
  if (node.Int("ceil_mode") != 0) Refuse(Unsupported("it has ceil_mode. Pad its input instead."));
  Attributes attributes = node.attributes;
  attributes.erase("p");
  attributes["count_include_pad"] = 1;
  return {Root(
      Emit("AveragePool", {powers}, attributes) * static_cast<double>(ElementCount(node.Get<Ints>("kernel_shape"))),
      p)};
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
  if (depth < 0) Refuse(Unsupported("the last extent of its indices is unknown. Give it in the model's value_info."));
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
      {"BatchNormalization", BatchNormalization},
      {"GatherND", GatherND},
      {"GlobalLpPool", LpPool},
      {"GridSample", ExpandGridSample},
      {"GRU", ExpandRecurrent},
      {"InstanceNormalization", InstanceNormalization},
      {"LpNormalization", LpNormalization},
      {"LpPool", LpPool},
      {"LRN", LocalResponseNormalization},
      {"LSTM", ExpandRecurrent},
      {"RNN", ExpandRecurrent},
      {"ScatterND", ScatterND},
  };
  return expansions;
}

std::vector<std::string_view> DifferentiableOperators() {
  std::vector<std::string_view> names = {// ONNX's functions.
                                         "Attention", "CastLike", "Celu", "CenterCropPad", "Gelu", "GroupNormalization",
                                         "HardSwish", "MeanVarianceNormalization", "Mish", "NegativeLogLikelihoodLoss",
                                         "RMSNormalization", "RotaryEmbedding", "SoftmaxCrossEntropyLoss", "Swish",
                                         // What lowering resolves, if the conditions and positions are constant.
                                         "ConcatFromSequence", "If", "SequenceAt", "SequenceConstruct",
                                         "SequenceInsert", "SplitToSequence"};
  for (const GradientRule& rule : GradientRules()) names.push_back(rule.name);
  for (const Expansion& expansion : Expansions()) names.push_back(expansion.name);
  std::ranges::sort(names);
  return names;
}

}  // namespace onnx_resume
