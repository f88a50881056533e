#include "onnx_ext/lower/split_step.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/refusal.h"
#include "onnx_ext/graph/ops.h"
#include "onnx_ext/lower/own_kernels.h"

namespace onnx_resume {
namespace {

// Moves each Shape, and each copy that makes an output, to just after the node that it reads.
std::vector<Node> WithEarlyShapes(std::vector<Node> nodes) {
  absl::flat_hash_map<std::string, size_t> place_of;
  std::vector<std::pair<size_t, size_t>> order;
  for (size_t i = 0; i < nodes.size(); ++i) {
    const size_t place = nodes[i].Is("", "Shape") || nodes[i].Is("", "Identity") ? place_of[nodes[i].inputs[0]] : i;
    for (const std::string& output : nodes[i].outputs) place_of[output] = place;
    order.emplace_back(place, i);
  }
  std::ranges::sort(order);
  std::vector<Node> moved;
  moved.reserve(nodes.size());
  for (const auto& [place, index] : order) moved.push_back(std::move(nodes[index]));
  return moved;
}

class Splitter {
 public:
  explicit Splitter(TrainingStep& step) : step_(step), builder_(*step.builder) {}

  SplitStep Split(const Values& also, bool own_kernels, size_t most_segments) && {
    split_.update = std::make_unique<Program>();
    AddOutput(ToFloat(step_.loss));
    AddOutput(step_.rate ? ToFloat(Sum(step_.rate)) : builder_.Constant(NAN, DType::kFloat32));
    for (const auto& [check, holds] : step_.checks) AddOutput(holds);
    for (const Value value : also) AddOutput(value);

    Values roots;
    for (size_t i = 0; i < step_.state.size(); ++i) {
      state_index_[step_.state[i].now.id()] = i;
      if (IsKernelBuffer(step_.state[i].now) && IsKernelBuffer(step_.state[i].next)) {
        roots.push_back(step_.state[i].next);
      } else {
        split_.copies.emplace_back(i, AddOutput(step_.state[i].next));
      }
    }
    for (const int index : KernelNodes(roots)) Translate(builder_.node(index));
    for (const TrainingStep::State& state : step_.state) {
      if (IsKernelBuffer(state.now) && IsKernelBuffer(state.next))
        split_.assignments.push_back({InProgram(state.now), InProgram(state.next)});
    }

    Values inputs = step_.data;
    const Values read = builder_.LeavesOf(outputs_);
    for (size_t i = 0; i < step_.state.size(); ++i) {
      if (!std::ranges::binary_search(read, step_.state[i].now.id(), {}, &Value::id)) continue;
      inputs.push_back(step_.state[i].now);
      split_.front_state.push_back(i);
    }
    // Weights go in as inputs, so that their bytes never pass through a message.
    constexpr size_t kLargestInitializer = 4096;
    std::vector<std::pair<Value, Tensor>> small;
    for (const auto& [value, tensor] : step_.fixed) {
      if (tensor.byte_size() <= kLargestInitializer) {
        small.emplace_back(value, tensor);
      } else {
        inputs.push_back(value);
        split_.constants.push_back(tensor);
      }
    }
    Model front = ModelOf(builder_, step_.opsets, inputs, small, outputs_);
    if (own_kernels) UseOwnKernels(builder_, outputs_, front);
    NameReshapedAxes(front.graph);
    front.graph.nodes = WithEarlyShapes(std::move(front.graph.nodes));
    split_.front = CutIntoSegments(std::move(front), builder_, most_segments);
    for (Model& segment : split_.front.models) {
      AddShapeOutputs(segment.graph);
      // ONNX Runtime runs first what the last node without a reader needs. Turned around, the nodes run in our order,
      // in which each layer's activations die with its gradients.
      std::ranges::reverse(segment.graph.nodes);
    }
    return std::move(split_);
  }

 private:
  size_t AddOutput(Value value) {
    outputs_.push_back(builder_.Distinct(value));
    return outputs_.size() - 1;
  }

  // A Shape that is an output does not keep its tensor waiting.
  void AddShapeOutputs(Graph& graph) {
    for (Node& node : std::exchange(graph.nodes, {})) {
      const Node& added = graph.nodes.emplace_back(std::move(node));
      if (!added.Is("", "Shape")) continue;
      graph.outputs.push_back({builder_.UniqueName("shape"), {DType::kInt64}});
      graph.nodes.push_back({"Identity", "", added.outputs, {graph.outputs.back().name}});
    }
  }

  // ONNX Runtime loses track of an axis at a Reshape to a computed shape. It then reuses the memory of no later tensor,
  // and takes quadratic time to find that out.
  void NameReshapedAxes(Graph& graph) const {
    absl::flat_hash_set<std::string_view> reshaped;
    for (const Node& node : graph.nodes) {
      if (node.Is("", "Reshape")) reshaped.insert(node.outputs[0]);
    }
    for (const int index : builder_.Ancestors(outputs_, {}, /*values_only=*/true)) {
      const BuiltNode& node = builder_.node(index);
      if (!reshaped.contains(node.outputs[0]) || builder_.ConstantOf(node.in[1])) continue;
      const ValueInfo info = builder_.InfoOf(node.out[0]);
      if (std::ranges::any_of(info.axis_names, [](const std::string& name) { return !name.empty(); }))
        graph.value_info.push_back(info);
    }
  }

  bool IsStaticTensor(Value value) const {
    return value && builder_.TypeOf(value).shape && value.dtype() != DType::kUnknown && IsStatic(value.shape());
  }

  bool IsKernelBuffer(Value value) const {
    if (!IsStaticTensor(value)) return false;
    const DType dtype = value.dtype();
    const bool is_counter = step_.has_small_counters && (dtype == DType::kInt64 || dtype == DType::kInt32);
    const bool scalar_type = is_counter || dtype == DType::kFloat64 || dtype == DType::kBool;
    return dtype == DType::kFloat32 || (scalar_type && ElementCount(value.shape()) == 1);
  }

  // What the algebra needs to know besides the tensors, or nothing if it cannot compute the node.
  std::optional<OpOptions> OptionsFor(const BuiltNode& node, Op op) const {
    const Value result = node.out[0];
    const Tensor* axes = node.in.size() > 1 ? builder_.ConstantOf(node.in[1]) : nullptr;
    if (!IsElementwise(op) && result.dtype() != DType::kFloat32) return std::nullopt;
    OpOptions options{.dtype = result.dtype()};
    switch (op) {
      case Op::kReshape:
      case Op::kExpand: options.ints = result.shape(); break;
      case Op::kTranspose:
        options.ints = node.Get<Ints>("perm");
        if (options.ints.empty()) return std::nullopt;
        break;
      case Op::kReduceSum:
        if (!axes || axes->count() == 0) return std::nullopt;
        for (const int64_t axis : axes->ToInts()) options.ints.push_back(Axis(axis, node.in[0].rank()));
        options.keep_axes = node.Int("keepdims", 1) != 0;
        break;
      case Op::kMatMul:
        if (node.in[0].rank() != 2 || node.in[1].rank() != 2) return std::nullopt;
        break;
      case Op::kCast:
        if (result.dtype() == DType::kBool && ElementCount(result.shape()) != 1) return std::nullopt;
        break;
      case Op::kMax:
      case Op::kMin:
      case Op::kMod:
        if (node.in.size() != 2 || node.Int("fmod") != 0) return std::nullopt;
        break;
      default: break;
    }
    return options;
  }

  static Values Operands(const BuiltNode& node, Op op) {
    return op == Op::kReshape || op == Op::kExpand || op == Op::kReduceSum ? Values{node.in[0]} : node.in;
  }

  // The nodes after the gradients that lead to `roots` through nodes that the kernel can all compute.
  std::vector<int> KernelNodes(const Values& roots) {
    Values forward = step_.gradients;
    forward.push_back(step_.loss);
    absl::flat_hash_set<int> excluded;
    for (const auto& [check, holds] : step_.checks) {
      for (const int index : builder_.Ancestors({holds})) excluded.insert(index);
    }
    for (const int index : builder_.Ancestors(forward)) {
      // Scalars such as the count are cheaper to compute twice than to hand over.
      const Value result = builder_.node(index).out[0];
      if (!IsStaticTensor(result) || IsFloat(result.dtype()) || !result.shape().empty()) excluded.insert(index);
    }
    const std::vector<int> candidates = builder_.Ancestors(roots);
    absl::flat_hash_set<int> computable;
    for (const int index : candidates) {
      const BuiltNode& node = builder_.node(index);
      const std::optional<Op> op = node.domain.empty() ? OpNamed(node.op) : std::nullopt;
      if (!op || excluded.contains(index)) continue;
      const auto available = [&](Value value) {
        return IsKernelBuffer(value) || (value && computable.contains(builder_.ProducerOf(value)));
      };
      const Value result = node.out[0];
      const bool representable = IsKernelBuffer(result) || (IsStaticTensor(result) && result.dtype() == DType::kBool);
      if (representable && std::ranges::all_of(Operands(node, *op), available) && OptionsFor(node, *op))
        computable.insert(index);
    }

    absl::flat_hash_set<int> needed;
    for (const Value root : roots) needed.insert(builder_.ProducerOf(root));
    std::vector<int> chosen;
    for (const int index : std::views::reverse(candidates)) {
      if (!needed.contains(index) || !computable.contains(index)) continue;
      chosen.push_back(index);
      for (const Value input : builder_.node(index).in) needed.insert(builder_.ProducerOf(input));
    }
    std::ranges::reverse(chosen);
    return chosen;
  }

  // NOLINTBEGIN(bugprone-unchecked-optional-access): KernelNodes has checked both.
  void Translate(const BuiltNode& node) {
    const Op op = *OpNamed(node.op);
    Values operands = Operands(node, op);
    for (Value& operand : operands) operand = InProgram(operand);
    translated_[node.out[0].id()] = split_.update->Apply(op, operands, *OptionsFor(node, op));
  }
  // NOLINTEND(bugprone-unchecked-optional-access)

  Value InProgram(Value value) {
    if (translated_.contains(value.id())) return translated_[value.id()];
    Program& program = *split_.update;
    if (const Tensor* constant = builder_.ConstantOf(value); constant && constant->shape().empty()) {
      return program.Constant(constant->Item(), constant->dtype());
    }
    const bool is_state = state_index_.contains(value.id());
    split_.update_inputs.push_back(
        {is_state, is_state ? state_index_[value.id()] : AddOutput(value), ElementCount(value.shape())});
    return translated_[value.id()] = program.Input(value.dtype(), value.shape());
  }

  TrainingStep& step_;
  GraphBuilder& builder_;
  SplitStep split_;
  Values outputs_;
  absl::flat_hash_map<int, size_t> state_index_;
  absl::flat_hash_map<int, Value> translated_;
};

}  // namespace

SplitStep Split(TrainingStep& step, const Values& also, bool own_kernels, size_t most_segments) {
  return Splitter(step).Split(also, own_kernels, most_segments);
}

}  // namespace onnx_resume
