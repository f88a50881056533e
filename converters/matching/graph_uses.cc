#include "converters/matching/graph_uses.h"

#include <algorithm>

#include "onnx_ext/expansion/importer.h"
#include "onnx_ext/graph/ops.h"
#include "onnx_ext/proto/onnx_tools.h"

namespace onnx_resume {
namespace {

// Follows a feature map back to an operator that has its channels on axis 1.
std::optional<bool> HasChannelsFirst(const GraphBuilder& builder, Value map) {
  Ints origins = AxisRange(0, map.rank());
  for (Value x = map; builder.ProducerOf(x) >= 0;) {
    const BuiltNode& node = builder.node(builder.ProducerOf(x));
    if (node.op.starts_with("Conv") || node.op.ends_with("Pool")) {
      if (std::ranges::is_sorted(origins)) return true;
      const bool is_last = origins.back() == 1 && std::is_sorted(origins.begin(), origins.end() - 1);
      return is_last ? std::optional(false) : std::nullopt;
    }
    const Ints order = node.Get<Ints>("perm");
    const auto input = std::ranges::find_if(node.in, [&](Value each) {
      return each && (!order.empty() || builder.TypeOf(each).shape == builder.TypeOf(x).shape);
    });
    if (input == node.in.end() || (node.op == "Transpose" && order.empty())) break;
    for (int64_t& axis : origins) axis = order.empty() ? axis : order.at(axis);
    x = *input;
  }
  return std::nullopt;
}

void NoteFlatten(const GraphBuilder& builder, Value rows, GraphUse& use) {
  Value x = rows;
  while (builder.ProducerOf(x) >= 0 && builder.TypeOf(x).shape == builder.TypeOf(rows).shape) {
    const BuiltNode& producer = builder.node(builder.ProducerOf(x));
    if (producer.in.empty() || !producer.in[0] || (producer.in.size() > 1 && producer.op != "Reshape")) break;
    x = producer.in[0];
  }
  Shape map = builder.TypeOf(x).shape.value_or(Shape{});
  if (map.size() < 3 || rows.rank() != 2) return;
  map.erase(map.begin());
  if (!IsStatic(map) || std::ranges::count_if(map, [](int64_t extent) { return extent > 1; }) < 2) return;
  use.feature_map = map;
  use.channels_first = HasChannelsFirst(builder, x);
}

// Follows an operand back to its weight, if only transposes lie between them.
void NoteAxes(const GraphBuilder& builder, Value operand, Axes axes, GraphUses& uses) {
  if (builder.TypeOf(operand).shape.value_or(Shape{}).size() != axes.size()) return;
  while (builder.ProducerOf(operand) >= 0) {
    const BuiltNode& node = builder.node(builder.ProducerOf(operand));
    if (node.op != "Transpose" && node.op != "Cast" && node.op != "Identity") return;
    const Axes after = axes;
    if (node.op == "Transpose") std::ranges::reverse(axes);
    for (size_t i = 0; const int64_t axis : node.Get<Ints>("perm")) axes.at(axis) = after.at(i++);
    operand = node.in[0];
  }
  uses[builder.NameOf(operand)].axes = axes;
}

void NoteRoles(const GraphBuilder& builder, const BuiltNode& node, GraphUses& uses) {
  const auto note = [&](size_t input, Role role) {
    const Value operand = input < node.in.size() ? node.in[input] : Value();
    if (operand && builder.ProducerOf(operand) < 0 && builder.TypeOf(operand).shape.value_or(Shape{}).size() == 1)
      uses[builder.NameOf(operand)].role = role;
  };
  if (node.op == "Add") note(0, Role::kBias);
  if (node.op == "Add") note(1, Role::kBias);
  if (node.op == "Gemm" || node.op.starts_with("Conv") || node.op.ends_with("Normalization")) note(2, Role::kBias);
  if (node.op == "BatchNormalization") note(3, Role::kMean);
  if (node.op == "BatchNormalization") note(4, Role::kVariance);
}

}  // namespace

std::optional<GraphUses> UsesInGraph(Model model) {
  if (model.graph.outputs.empty()) return std::nullopt;
  model.training.clear();
  model = Normalize(model);
  GraphBuilder builder(model.opsets.at(""));
  Importer importer(builder, model.graph, [](float number) { return number; }, /*dropout=*/false);
  for (const ValueInfo& input : model.graph.inputs) importer.Define(input.name, builder.Leaf(input));
  for (const NamedTensor& initializer : model.graph.initializers)
    importer.Define(initializer.name, builder.Leaf(initializer));
  importer.Run();
  Values outputs;
  for (const ValueInfo& output : model.graph.outputs) outputs.push_back(importer.Find(output.name));
  GraphUses uses;
  for (const int index : builder.Ancestors(outputs)) {
    const BuiltNode& node = builder.node(index);
    NoteRoles(builder, node, uses);
    if (node.op == "Conv" || node.op == "ConvTranspose")
      NoteAxes(builder, node.in[1], OutputsFirst(node.in[1].rank()), uses);
    if (node.op != "MatMul" && node.op != "Gemm") continue;
    NoteAxes(builder, node.in[0], node.Int("transA") != 0 ? "io" : "oi", uses);
    NoteAxes(builder, node.in[1], node.Int("transB") != 0 ? "oi" : "io", uses);
    GraphUse flattened;
    NoteFlatten(builder, node.in[0], flattened);
    const Values weights = flattened.feature_map.empty() ? Values() : builder.LeavesOf({node.in[1]});
    if (weights.size() == 1) NoteFlatten(builder, node.in[0], uses[builder.NameOf(weights[0])]);
  }
  return uses;
}

}  // namespace onnx_resume
