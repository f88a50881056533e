#include "onnx_ext/gradient/lstm_shortcut.h"

#include <algorithm>

namespace onnx_resume {
namespace {

// sum = item + h * recurrent + biases;  c = sigmoid(f) c + sigmoid(i) tanh(g);  h = sigmoid(o) tanh(c)
struct LstmCell {
  Value sum = {};
  Value recurrent = {};
  Values biases = {};
  Ints gates = {};  // Which quarters of the sum are i, f, g and o.
};

Value OperandOf(Value value, const char* op) {
  const BuiltNode* node = MadeBy(value, op);
  return node ? node->in[0] : Value();
}

// Of sigmoid(gate) * other, in either order.
std::pair<Value, Value> GateAndOther(Value product) {
  const BuiltNode* node = MadeBy(product, "Mul");
  if (!node) return {};
  const size_t gate = OperandOf(node->in[0], "Sigmoid") ? 0 : 1;
  return {OperandOf(node->in[gate], "Sigmoid"), node->in[1 - gate]};
}

std::optional<int64_t> QuarterOf(Value gate, Value sum, int64_t units) {
  const BuiltNode* node = gate ? &BuilderOf(gate).node(std::max(BuilderOf(gate).ProducerOf(gate), 0)) : nullptr;
  if (!node || node->in.empty() || !node->in[0].Is(sum) || !BuilderOf(gate).TypeOf(gate).shape ||
      gate.shape() != Shape{sum.shape()[0], units})
    return std::nullopt;
  if (node->Is("", "Split") && std::ranges::all_of(node->out, [&](Value each) { return each.shape() == gate.shape(); }))
    return std::ranges::find(node->out, gate.id(), &Value::id) - node->out.begin();
  const auto number = [&](size_t input, int64_t absent) {
    if (input >= node->in.size() || !node->in[input]) return absent;
    const Tensor* known = BuilderOf(gate).ConstantOf(node->in[input]);
    return known && known->count() == 1 ? known->ToInts()[0] : INT64_MIN;
  };
  if (!node->Is("", "Slice") || number(1, 0) < 0 || number(1, 0) % units != 0 || number(4, 1) != 1) return std::nullopt;
  return number(1, 0) / units;
}

bool FindTerms(const BuiltNode& scan, const ScanBody& body, LstmCell& cell) {
  const auto is_outer = [&](Value value) {
    return std::any_of(scan.in.begin() + 3, scan.in.end(), [&](Value each) { return each.Is(value); });
  };
  const int64_t width = cell.sum.shape()[1];
  int items = 0;
  for (Values pending = {cell.sum}; !pending.empty();) {
    const Value term = pending.back();
    pending.pop_back();
    const BuiltNode* product = MadeBy(term, "MatMul");
    if (is_outer(term)) {
      if (term.shape() != Shape{width} || std::ranges::count(cell.biases, term.id(), &Value::id) > 0) return false;
      cell.biases.push_back(term);
    } else if (const BuiltNode* sum = MadeBy(term, "Add")) {
      pending.insert(pending.end(), sum->in.begin(), sum->in.end());
    } else if (product && !cell.recurrent && product->in[0].Is(body.inputs[0]) && is_outer(product->in[1])) {
      cell.recurrent = product->in[1];
    } else if (!term.Is(body.inputs[2]) || ++items > 1) {
      return false;
    }
  }
  return items == 1 && cell.recurrent && cell.recurrent.shape() == Shape{width / 4, width};
}

std::optional<LstmCell> CellOf(const BuiltNode& scan, const ScanBody& body) {
  const auto is_matrix = [](Value value) {
    return value.dtype() == DType::kFloat32 && BuilderOf(value).TypeOf(value).shape && value.rank() == 2;
  };
  if (body.state_count != 2 || body.inputs.size() != 3 || !std::ranges::all_of(body.inputs, is_matrix))
    return std::nullopt;
  const int64_t units = body.inputs[0].shape()[1];
  const Value next_cell = OperandOf(body.outputs[1], "Identity");
  const auto [output_gate, shown] = GateAndOther(OperandOf(body.outputs[0], "Identity"));
  const BuiltNode* update = MadeBy(next_cell, "Add");
  if (units < 1 || !update || !OperandOf(shown, "Tanh").Is(next_cell)) return std::nullopt;
  const size_t kept = GateAndOther(update->in[0]).second.Is(body.inputs[1]) ? 0 : 1;
  const auto [forget_gate, before] = GateAndOther(update->in[kept]);
  const auto [input_gate, candidate] = GateAndOther(update->in[1 - kept]);
  LstmCell cell{MadeBy(output_gate, "Split") ? OperandOf(output_gate, "Split") : OperandOf(output_gate, "Slice")};
  if (!before.Is(body.inputs[1]) || !cell.sum || !is_matrix(cell.sum) || cell.sum.shape()[1] != 4 * units ||
      body.inputs[1].shape()[1] != units || body.inputs[2].shape()[1] != 4 * units ||
      (body.inputs[2].shape()[0] == 1) != (body.inputs[0].shape()[0] == 1))
    return std::nullopt;
  for (const Value gate : {input_gate, forget_gate, OperandOf(candidate, "Tanh"), output_gate})
    cell.gates.push_back(QuarterOf(gate, cell.sum, units).value_or(-1));
  if (!std::ranges::is_permutation(cell.gates, Ints{0, 1, 2, 3}) || !FindTerms(scan, body, cell)) return std::nullopt;
  return cell;
}

}  // namespace

std::optional<LstmShortcut> LstmShortcutOf(const Backward& b) {
  GraphBuilder& builder = b.builder();
  const ScanBody& body = b.node.body.value();  // NOLINT(bugprone-unchecked-optional-access)
  const std::optional<LstmCell> cell = CellOf(b.node, body);
  if (!cell) return std::nullopt;
  const auto is_hidden = [&](size_t i) {
    return OperandOf(body.outputs[i], "Identity").Is(OperandOf(body.outputs[0], "Identity"));
  };
  Value seeds;
  for (size_t i = 2; i < b.gradients.size(); ++i) {
    if (b.gradients[i] && !is_hidden(i)) return std::nullopt;
    if (b.gradients[i]) seeds = seeds ? seeds + b.gradients[i] : b.gradients[i];
  }

  Value projected = b.node.in[2];
  Value bias = Full(builder, {cell->recurrent.shape()[1]}, 0);
  for (const Value term : cell->biases) bias = bias + term;
  if (const BuiltNode* sum = MadeBy(projected, "Add"); sum && builder.TypeOf(sum->in[1]).shape == bias.shape() &&
                                                       builder.TypeOf(sum->in[0]).shape == projected.shape()) {
    bias = bias + sum->in[1];
    projected = sum->in[0];
  }
  const TensorType state = builder.TypeOf(b.node.in[0]);
  const TensorType wide = builder.TypeOf(b.node.in[2]);
  const TensorType narrow = {DType::kFloat32,
                             Shape{projected.shape()[0], b.node.in[0].shape()[0], cell->recurrent.shape()[0]}};
  Node kernel{
      .op = "Lstm", .domain = kKernelDomain, .attributes = {{"gates", cell->gates}, {"reverse", Ints{body.reverse}}}};
  // The last h and c; then for each step its h, the h and c that entered it, and its gates.
  const Values forward = builder.Add(kernel, {projected, cell->recurrent, b.node.in[0], b.node.in[1], bias},
                                     {state, state, narrow, narrow, narrow, wide});
  for (size_t i = 0; i < b.node.out.size(); ++i) {
    if (i < 2 || is_hidden(i)) builder.SetShortcut(b.node.out[i], forward[std::min<size_t>(i, 2)]);
    if (i >= 2 && OperandOf(body.outputs[i], "Identity").Is(body.inputs[0]))
      builder.SetShortcut(b.node.out[i], forward[3]);
  }

  const auto seed = [&](size_t i) { return b.gradients[i] ? b.gradients[i] : FullLike(forward[i], 0); };
  kernel.op = "LstmGradient";
  const Values gradients = builder.Add(
      kernel, {forward[5], cell->recurrent, seed(0), seed(1), seeds ? seeds : FullLike(forward[2], 0), forward[4]},
      {state, state, wide});
  LstmShortcut shortcut{.of_input = {}, .of_product = gradients[2]};
  for (size_t i = 0; i < b.node.in.size(); ++i) {
    if (i < gradients.size()) shortcut.of_input[i] = gradients[i];
    if (i >= gradients.size() && std::ranges::count(cell->biases, b.node.in[i].id(), &Value::id) > 0)
      shortcut.of_input[i] = Sum(gradients[2], {0, 1});
  }
  return shortcut;
}

}  // namespace onnx_resume
