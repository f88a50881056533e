// RNN, GRU and LSTM as a Scan for each direction.
#include <absl/strings/ascii.h>

#include <map>

#include "onnx_ext/expansion/expansions.h"

namespace onnx_resume {
namespace {

using Activation = std::function<Value(Value)>;

// Those of all directions, in a row. Each takes the next of the alphas and betas, if it has any.
std::vector<Activation> Activations(const Node& node, int64_t directions) {
  static const std::map<std::string, std::pair<std::string, int>> known = {
      {"relu", {"Relu", 0}},         {"tanh", {"Tanh", 0}},
      {"sigmoid", {"Sigmoid", 0}},   {"softsign", {"Softsign", 0}},
      {"softplus", {"Softplus", 0}}, {"leakyrelu", {"LeakyRelu", 1}},
      {"elu", {"Elu", 1}},           {"hardsigmoid", {"HardSigmoid", 2}}};
  const Strings usual = node.op == "RNN"   ? Strings{"Tanh"}
                        : node.op == "GRU" ? Strings{"Sigmoid", "Tanh"}
                                           : Strings{"Sigmoid", "Tanh", "Tanh"};
  const Strings names = node.Get("activations", usual);
  std::array lists = {node.Get<std::vector<float>>("activation_alpha"),
                      node.Get<std::vector<float>>("activation_beta")};
  std::vector<Activation> activations;
  for (size_t i = 0; i < usual.size() * directions; ++i) {
    const std::string& name = names.at(i % names.size());
    const auto found = known.find(absl::AsciiStrToLower(name));
    if (found == known.end()) Refuse(Unsupported("it has the activation ", name, ". Write the layer as a Scan."));
    Attributes attributes;
    for (int k = 0; k < found->second.second && !lists[k].empty(); ++k) {
      attributes[k == 0 ? "alpha" : "beta"] = lists[k].front();
      lists[k].erase(lists[k].begin());
    }
    activations.emplace_back([op = found->second.first, attributes](Value x) { return Emit(op, {x}, attributes); });
  }
  return activations;
}

// One direction's step, from the projected input and the states to the next states.
struct Cell {
  Values Step(Value projected, const Values& states) const {
    if (node.op == "GRU") return {Gru(projected, states[0])};
    const Value sum = projected + Recur(states[0]);
    return node.op == "RNN" ? Values{Activate(0, sum)} : Lstm(sum, states[1]);
  }

  Value Recur(Value h) const { return MatMul(h, Transpose(recurrent, {1, 0})) + recurrent_bias; }
  Value Gate(Value packed, int64_t index) const { return Slice(packed, -1, index * units, (index + 1) * units); }

  Value Activate(size_t index, Value x) const {
    const double limit = node.Get("clip", 0.0F);
    return activations[index](limit > 0 ? Clamp(x, -limit, limit) : x);
  }

  Value Gru(Value projected, Value h) const {
    const Value recurred = Recur(h);
    const Value update = Activate(0, Gate(projected, 0) + Gate(recurred, 0));
    const Value reset = Activate(0, Gate(projected, 1) + Gate(recurred, 1));
    const Value memory = node.Int("linear_before_reset") != 0 ? reset * Gate(recurred, 2) : Gate(Recur(reset * h), 2);
    return (1 - update) * Activate(1, Gate(projected, 2) + memory) + update * h;
  }

  // The gates are packed as input, output, forget, cell.
  Values Lstm(Value sum, Value c) const {
    const auto gate = [&](int64_t index, Value seen) {
      return Activate(0, peepholes ? Gate(sum, index) + Gate(peepholes, index) * seen : Gate(sum, index));
    };
    const Value input = gate(0, c);
    const Value next = (node.Int("input_forget") != 0 ? 1 - input : gate(2, c)) * c + input * Activate(1, Gate(sum, 3));
    return {gate(1, next) * activations[2](next), next};
  }

  const Node& node;
  int64_t units;
  std::span<const Activation> activations;
  Value recurrent;
  Value recurrent_bias;
  Value peepholes;
};

}  // namespace

Values ExpandRecurrent(const Node& node, const Values& inputs) {
  GraphBuilder& builder = BuilderOf(inputs.at(0));
  const auto direction = node.Get<std::string>("direction");
  const int64_t directions = direction == "bidirectional" ? 2 : 1;
  const bool batch_first = node.Int("layout") != 0;
  const Value x = batch_first ? MoveAxis(inputs[0], 0, 1) : inputs[0];
  const int64_t units = node.Int("hidden_size", inputs.at(2).shape().back());
  if (units < 1) Refuse(Invalid("it needs a hidden_size"));
  const int64_t width = units * (node.op == "RNN" ? 1 : node.op == "GRU" ? 3 : 4);
  const size_t state_count = node.op == "LSTM" ? 2 : 1;
  const std::vector<Activation> activations = Activations(node, directions);
  const size_t per_direction = activations.size() / directions;
  const Value lengths = inputs.size() > 4 && inputs[4] ? Unsqueeze(Cast(inputs[4], DType::kInt64), {1}) : Value();
  const Dims state_dims = {DimOf(x, 1), units};

  std::vector<Values> results(1 + state_count);
  for (int64_t d = 0; d < directions; ++d) {
    const auto own = [&](size_t input, int64_t axis = 0) {
      return input < inputs.size() && inputs[input] ? Take(inputs[input], axis, d) : Value();
    };
    const Value biases = own(3) ? own(3) : Full(builder, {2 * width}, 0, x.dtype());
    const Cell cell{node,
                    units,
                    std::span(activations).subspan(d * per_direction, per_direction),
                    own(2),
                    Slice(biases, 0, width, 2 * width),
                    own(7)};
    Values states;
    for (size_t i = 0; i < state_count; ++i) {
      const Value given = own(5 + i, batch_first ? 1 : 0);
      states.push_back(given ? ReshapeTo(given, state_dims) : Full(builder, state_dims, 0, x.dtype()));
    }
    Values sequences = {MatMul(x, Transpose(own(1), {1, 0})) + Slice(biases, 0, 0, width)};
    if (lengths) sequences.push_back(Iota(builder, DimOf(x, 0)));
    const auto step = [&](const Values& items) {
      Values next = cell.Step(items[state_count], items);
      next.push_back(next[0]);
      // Past the end of a sequence the states stay and the output is 0.
      for (size_t i = 0; lengths && i <= state_count; ++i) {
        next[i] = Where(Less(items.back(), lengths), next[i], i < state_count ? Operand(items[i]) : Operand(0));
      }
      return next;
    };
    const Values scanned = builder.Scan(states, sequences, step, direction == "reverse" || d == 1);
    results[0].push_back(Unsqueeze(ReshapeTo(scanned.back(), Join({DimOf(x, 0)}, state_dims)), {1}));
    for (size_t i = 0; i < state_count; ++i) results[1 + i].push_back(Unsqueeze(scanned[i], {0}));
  }
  Values outputs;
  for (const Values& parts : results) {
    const int64_t axis = outputs.empty() ? 1 : 0;
    outputs.push_back(MoveAxis(Concat(parts, axis), batch_first ? axis + 1 : 0, 0));
  }
  return outputs;
}

}  // namespace onnx_resume
