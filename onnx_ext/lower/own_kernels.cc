#include "onnx_ext/lower/own_kernels.h"

#include <algorithm>

#include "onnx_ext/graph/noise.h"
#include "onnx_ext/lower/channels_last.h"
#include "onnx_ext/lower/fused_graph.h"
#include "onnx_ext/lower/loop_terms.h"

namespace onnx_resume {
namespace {

Value DrawKernelFor(const BuiltNode& node) {
  const Noise::Draw draw = Noise::DrawOf(node, node.in);
  const BuiltNode* flat = MadeBy(draw.indices, "Reshape");
  const BuiltNode* range = MadeBy(flat ? flat->in[0] : draw.indices, "Range");
  GraphBuilder& builder = BuilderOf(node.out[0]);
  const auto is = [&](size_t input, double number) {
    const Tensor* known = builder.ConstantOf(range->in[input]);
    return known && known->Item() == number;
  };
  if (draw.keys.empty() || !range || !is(0, 0) || !is(2, 1) || draw.indices.rank() != 1) return {};
  Values inputs = draw.keys;
  inputs.insert(inputs.begin(), range->in[1]);
  return builder.Add({.op = "Draw", .domain = kKernelDomain}, inputs, {builder.TypeOf(node.out[0])})[0];
}

Value SoftmaxKernelFor(const BuiltNode& node) {
  GraphBuilder& builder = BuilderOf(node.out[0]);
  const TensorType& type = builder.TypeOf(node.out[0]);
  if (!node.Is("", "Softmax") || type.dtype != DType::kFloat32 || !type.shape || type.shape->empty() ||
      Axis(node.Int("axis", -1), std::ssize(*type.shape)) + 1 != std::ssize(*type.shape))
    return {};
  return builder.Add({.op = "Softmax", .domain = kKernelDomain}, node.in, {type})[0];
}

// The gradient of a matrix from the rows of whole sequences. With few rows, ONNX Runtime's own product is faster.
Value ProductKernelFor(const BuiltNode& node) {
  if (!node.Is("", "Gemm") || node.in.size() != 2 || node.out[0].dtype() != DType::kFloat32 ||
      node.Int("transA") == 0 || node.Int("transB") != 0 || node.Get("alpha", 1.0F) != 1)
    return {};
  GraphBuilder& builder = BuilderOf(node.out[0]);
  const auto is_flattened = [&](Value rows) {
    const BuiltNode* flat = MadeBy(rows, "Reshape");
    return flat && builder.TypeOf(flat->in[0]).shape.value_or(Shape()).size() > 2;
  };
  constexpr int64_t kLeastElements = 1 << 14;
  const TensorType& type = builder.TypeOf(node.out[0]);
  if (!std::ranges::all_of(node.in, is_flattened) || !type.shape || !IsStatic(*type.shape) ||
      ElementCount(*type.shape) < kLeastElements)
    return {};
  return builder.Add({.op = "ProductOverRows", .domain = kKernelDomain}, node.in, {type})[0];
}

// A Shape would make its tensor be stored. An operand of the same shape serves as well.
Value EarlierOfSameShape(const GraphBuilder& builder, Value x) {
  while (builder.ProducerOf(x) >= 0) {
    const std::optional<LoopTerm> term = LoopTermOf(builder.node(builder.ProducerOf(x)));
    if (!term || term->is_sum()) break;
    const auto alike = std::ranges::find(term->operands, term->shape, &Value::shape);
    if (alike == term->operands.end()) break;
    x = builder.Fastest(*alike);
  }
  return x;
}

// The nodes that the outputs need once every shortcut is taken.
class FastestNodes {
 public:
  FastestNodes(GraphBuilder& builder, const Values& outputs) : builder_(builder), outputs_(outputs) {}

  // `rewrite` may give a node's results shortcuts. The nodes that it makes for those take the node's place in the
  // order.
  void Rewrite(absl::FunctionRef<void(const BuiltNode&)> rewrite) {
    for (const BuiltNode& node : InOrder()) {
      const int first_new = builder_.node_count();
      if (builder_.Fastest(node.out[0]).Is(node.out[0])) rewrite(node);
      for (int index = first_new; index < builder_.node_count(); ++index) place_of_[index] = PlaceOf(node);
    }
  }

  std::vector<BuiltNode> InOrder() const {
    std::vector<BuiltNode> nodes = Needed();
    std::ranges::sort(nodes, {}, [&](const BuiltNode& node) { return std::pair(PlaceOf(node), node.out[0].id()); });
    absl::flat_hash_map<int, size_t> maker_of;
    for (size_t i = 0; i < nodes.size(); ++i) {
      for (const Value result : nodes[i].out) maker_of[result.id()] = i;
    }
    // A shortcut may have been made after its readers.
    std::vector<BuiltNode> ordered;
    std::vector<bool> is_placed(nodes.size());
    for (size_t first = 0; first < nodes.size(); ++first) {
      for (std::vector<size_t> pending = {first}; !pending.empty();) {
        const size_t index = pending.back();
        for (const Value input : is_placed[index] ? Values() : nodes[index].in) {
          const auto maker = maker_of.find(input.id());
          if (maker != maker_of.end() && !is_placed[maker->second]) pending.push_back(maker->second);
        }
        if (pending.back() != index) continue;
        pending.pop_back();
        if (!is_placed[index]) ordered.push_back(std::move(nodes[index]));
        is_placed[index] = true;
      }
    }
    return ordered;
  }

 private:
  int PlaceOf(const BuiltNode& node) const {
    const int index = builder_.ProducerOf(node.out[0]);
    return place_of_.contains(index) ? place_of_.at(index) : index;
  }

  std::vector<BuiltNode> Needed() const {
    std::vector<BuiltNode> nodes;
    absl::flat_hash_set<int> found;
    // Outputs keep their names, and so do the values that subgraphs read.
    Values named = outputs_;
    for (Values pending = outputs_; !pending.empty();) {
      const int producer = pending.back() ? builder_.ProducerOf(builder_.Fastest(pending.back())) : -1;
      pending.pop_back();
      if (producer < 0 || !found.insert(producer).second) continue;
      BuiltNode& node = nodes.emplace_back(WithoutMarker(builder_.node(producer)));
      for (size_t i = 0; i < node.in.size(); ++i)
        i < node.inputs.size() ? void(node.in[i] = builder_.Fastest(node.in[i])) : named.push_back(node.in[i]);
      if (node.Is("", "Shape")) node.in[0] = EarlierOfSameShape(builder_, node.in[0]);
      pending.insert(pending.end(), node.in.begin(), node.in.end());
    }
    absl::flat_hash_set<int> renamed;
    for (const Value value : named) {
      const Value fastest = builder_.Fastest(value);
      if (!fastest.Is(value) && !found.contains(builder_.ProducerOf(value)) && renamed.insert(value.id()).second)
        nodes.push_back({{.op = "Identity", .inputs = {""}}, {fastest}, {value}});
    }
    return nodes;
  }

  GraphBuilder& builder_;
  const Values& outputs_;
  absl::flat_hash_map<int, int> place_of_;
};

}  // namespace

void UseOwnKernels(GraphBuilder& builder, const Values& outputs, Model& model) {
  FastestNodes fastest(builder, outputs);
  ChannelsLast layouts(builder);
  fastest.Rewrite([&](const BuiltNode& node) {
    for (const auto kernel_for : {DrawKernelFor, SoftmaxKernelFor, ProductKernelFor}) {
      if (const Value faster = kernel_for(node)) return builder.SetShortcut(node.out[0], faster);
    }
    layouts.Visit(node);
  });

  WriteFused(builder, fastest.InOrder(), outputs, model.graph);
  model.opsets[kKernelDomain] = 1;
}

}  // namespace onnx_resume
