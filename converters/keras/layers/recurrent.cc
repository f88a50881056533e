// Recurrent layers are Scans. ONNX's LSTM and GRU have no room for Keras's masks, dropout and activations.
#include <algorithm>

#include "converters/keras/layers/convolution.h"
#include "converters/keras/layers/noise.h"

namespace onnx_resume::keras {
namespace {

// What all kinds share. The kernels hold the gates side by side. Over a sequence of images, they are convolutions.
class Cell {
 public:
  Cell(LayerCall& c, Value sequence, int64_t gates, const std::string& scope, bool two_biases = false)
      : call_(c), convolves_(sequence.rank() > 3), units_(c.config.Count(convolves_ ? "filters" : "units")) {
    c.config.Ignore({"unit_forget_bias", "unroll", "use_cudnn"});
    const WeightOptions options{"cell", scope};
    const auto weight = [&](const char* role, int64_t width) {
      Shape shape = convolves_ ? c.config.IntList("kernel_size", {}, c.spatial_rank()) : Shape{};
      shape.insert(shape.end(), {width, gates * units_});
      return c.Weight(role, shape, options);
    };
    const Value kernel = weight("kernel", c.Extent(sequence, -1));
    recurrent_kernel_ = weight("recurrent_kernel", units_);

    const double recurrent_rate = DropRate(c, "recurrent_dropout");
    const bool mask_per_gate =
        convolves_ || c.config.Int("implementation", recurrent_rate > 0 && c.dialect().AtLeast(3, 8) ? 1 : 2) == 1;
    const auto masks = [&](const Dims& dims, double rate) {
      Values drawn;
      for (int64_t gate = 0; gate < (mask_per_gate && rate > 0 && c.training ? gates : 1); ++gate)
        drawn.push_back(DropoutFactor(c, dims, rate));
      return drawn;
    };
    projected_ =
        Project(sequence, kernel, masks(DimsOf(sequence, 1, sequence.rank()), DropRate(c, "dropout")), 0, gates);
    state_masks_ = masks(StateDims(), recurrent_rate);
    if (!c.config.Flag("use_bias", true)) return;
    const Value bias = c.Weight("bias", two_biases ? Shape{2, gates * units_} : Shape{gates * units_}, options);
    projected_ = projected_ + (two_biases ? Take(bias, 0, 0) : bias);
    if (two_biases) recurrent_bias_ = Take(bias, 0, 1);
  }

  Dims StateDims() const { return Join(DimsOf(projected_, 1, projected_.rank() - 1), {units_}); }
  // The inputs' part of the gates, for all steps at once.
  Value projected() const { return projected_; }
  // The state's part of the gates from `first` to before `last`.
  Value Recur(Value state, int64_t first, int64_t last) const {
    const Value product = Project(state, recurrent_kernel_, state_masks_, first, last);
    return recurrent_bias_ ? product + Gates(recurrent_bias_, first, last) : product;
  }
  Value Gates(Value all, int64_t first, int64_t last) const {
    return first == 0 && last * units_ == all.shape().back() ? all : Slice(all, -1, first * units_, last * units_);
  }
  Value Gate(Value all, int64_t index) const { return Gates(all, index, index + 1); }
  Value Activation(Value x) const { return Activate(call_, x, "activation", "tanh").value; }
  Value GateActivation(Value x) const { return Activate(call_, x, "recurrent_activation", "sigmoid").value; }

 private:
  // `x` is a state, or the whole sequence.
  Value Applied(Value x, Value kernel) const {
    if (!convolves_) return MatMul(x, kernel);
    if (x.rank() == kernel.rank()) return ConvolveChannelsLast(call_, x, kernel, /*keeps_size=*/true);
    const Dims leading = DimsOf(x, 0, 2);
    const Value images = ReshapeTo(x, Join({Product(leading)}, DimsOf(x, 2, x.rank())));
    const Value y = ConvolveChannelsLast(call_, images, kernel, /*keeps_size=*/false);
    return ReshapeTo(y, Join(leading, DimsOf(y, 1, y.rank())));
  }

  Value Project(Value x, Value kernel, const Values& masks, int64_t first, int64_t last) const {
    if (masks.size() == 1) return Applied(masks[0] ? x * masks[0] : x, Gates(kernel, first, last));
    Values parts;
    for (int64_t gate = first; gate < last; ++gate) parts.push_back(Applied(x * masks[gate], Gate(kernel, gate)));
    return Concat(parts, -1);
  }

  LayerCall& call_;
  bool convolves_;
  int64_t units_;

  Value recurrent_kernel_;
  Value recurrent_bias_;
  Value projected_;
  Values state_masks_;
};

// From the states and one step of Cell::projected to the next states. The first is also the output.
using StepFunction = std::function<Values(const Values& states, Value projected)>;

// From Keras 3.16 on, these layers use a mask, but only ConvLSTM passes it on.
Value PassedOn(LayerCall& c, Value mask) {
  return c.dialect().AtLeast(3, 16) && !c.class_name().starts_with("Conv") ? Value() : mask;
}

// To [time, batch, ...], in the order in which the layer reads it.
Value TimeFirst(LayerCall& c, Value x) {
  x = MoveAxis(x, 1, 0);
  return c.config.Flag("go_backwards") ? Reverse(x, 0) : x;
}

Value Sequence(LayerCall& c, int64_t rank = 3) {
  c.config.RequireOff({"time_major"});
  if (c.config.Flag("stateful"))
    Refuse(Unsupported("it is stateful, and its state between batches is not in the file."));
  const Value x = ToFloat(c.inputs().at(0).value);
  if (x.rank() != rank)
    Refuse(Invalid("its input has the shape ", ShapeText(x.shape()), ", but must have ", rank, " axes"));
  return TimeFirst(c, x);
}

// Keras 2 appends them to the inputs.
Flows InitialStates(LayerCall& c) {
  const Flows inputs = c.inputs();
  const Flows given = c.FlowsIn(c.Argument(1, "initial_state"));
  return inputs.size() > 1 ? Flows(inputs.begin() + 1, inputs.end()) : given;
}

Flows Unroll(LayerCall& c, const Cell& cell, size_t state_count, const StepFunction& step) {
  const Value zeros = Full(c.builder(), cell.StateDims(), 0);
  Values states;
  for (const Flow& state : InitialStates(c)) states.push_back(state.value);
  if (states.empty()) states.assign(state_count, zeros);
  if (states.size() != state_count)
    Refuse(Invalid("it needs ", state_count, " initial states, but gets ", states.size()));

  // At a masked step the states stay, and the output repeats the last one or is zero. So that is carried too.
  const Value mask = c.mask();
  const bool zero_when_masked = c.config.Flag("zero_output_for_mask");
  Values sequences = {cell.projected()};
  if (mask) {
    states.push_back(zeros);
    sequences.push_back(Unsqueeze(TimeFirst(c, mask), AxisRange(mask.rank(), cell.projected().rank())));
  }
  const Values results = c.builder().Scan(states, sequences, [&](const Values& items) {
    Values next = step(items, items[states.size()]);
    if (mask) {
      next.push_back(Where(items.back(), next[0], zero_when_masked ? Operand(0) : items[state_count]));
      for (size_t i = 0; i < state_count; ++i) next[i] = Where(items.back(), next[i], items[i]);
    }
    next.push_back(mask ? next.back() : next[0]);
    return next;
  });

  Flows outputs = {c.config.Flag("return_sequences") ? Flow{MoveAxis(results.back(), 0, 1), PassedOn(c, mask)}
                                                     : Flow{results[mask ? state_count : 0]}};
  for (size_t i = 0; i < (c.config.Flag("return_state") ? state_count : 0); ++i) outputs.push_back({results[i]});
  return outputs;
}

Flows SimpleRnn(LayerCall& c) {
  const Cell cell(c, Sequence(c), 1, "simple_rnn_cell");
  return Unroll(c, cell, 1, [&](const Values& states, Value x) {
    return Values{cell.Activation(x + cell.Recur(states[0], 0, 1))};
  });
}

// The gates are input, forget, candidate and output.
Flows UnrollLstm(LayerCall& c, const Cell& cell) {
  return Unroll(c, cell, 2, [&](const Values& states, Value x) {
    const Value z = x + cell.Recur(states[0], 0, 4);
    const auto gate = [&](int64_t index) { return cell.GateActivation(cell.Gate(z, index)); };
    const Value carry = gate(1) * states[1] + gate(0) * cell.Activation(cell.Gate(z, 2));
    return Values{gate(3) * cell.Activation(carry), carry};
  });
}

Flows Lstm(LayerCall& c) { return UnrollLstm(c, Cell(c, Sequence(c), 4, "lstm_cell")); }

Flows ConvLstm(LayerCall& c) {
  if (ChannelsFirst(c)) Refuse(Unsupported("it has its channels first."));
  if (c.dialect().keras3() && !c.dialect().AtLeast(3, 5) &&
      DropRate(c, "dropout") + DropRate(c, "recurrent_dropout") > 0)
    Refuse(Unsupported("it has dropout, which Keras did not always apply before 3.5."));
  return UnrollLstm(c, Cell(c, Sequence(c, c.spatial_rank() + 3), 4, "conv_lstm_cell"));
}

// The gates are update, reset and candidate.
Flows Gru(LayerCall& c) {
  const bool reset_after = c.config.Flag("reset_after", !c.dialect().standalone());
  const Cell cell(c, Sequence(c), 3, "gru_cell", reset_after);
  return Unroll(c, cell, 1, [&](const Values& states, Value x) {
    const Value h = states[0];
    const Value gates = cell.Gates(x, 0, 2) + cell.Recur(h, 0, 2);
    const Value update = cell.GateActivation(cell.Gate(gates, 0));
    const Value reset = cell.GateActivation(cell.Gate(gates, 1));
    const Value candidate =
        cell.Activation(cell.Gate(x, 2) + (reset_after ? reset * cell.Recur(h, 2, 3) : cell.Recur(reset * h, 2, 3)));
    return Values{update * h + (1 - update) * candidate};
  });
}

Flows Bidirectional(LayerCall& c) {
  const Json& given = c.config.Get("layer");
  const bool sequences = Member(Member(given, "config"), "return_sequences") == true;
  const Flows states = InitialStates(c);
  const auto run = [&](int side) {
    Json layer = side == 1 && c.config.Has("backward_layer") ? c.config.Get("backward_layer") : given;
    Json& config = layer.at("config");
    if (side == 1 && !c.config.Has("backward_layer")) config["go_backwards"] = Member(config, "go_backwards") != true;
    const std::string prefix = side == 0 ? "forward_" : "backward_";
    if (!LayerName(layer).starts_with(prefix)) config["name"] = prefix + LayerName(layer);
    if (!c.dialect().standalone()) config["zero_output_for_mask"] = sequences;
    layer.erase("shared_object_id");
    Arguments arguments;
    arguments.args.push_back(arguments.Refer({c.inputs().at(0).value, c.mask()}));
    for (size_t i = 0; i < states.size() / 2; ++i)
      arguments.kwargs["initial_state"].push_back(arguments.Refer(states[side * states.size() / 2 + i]));
    return c.CallInner(layer, side, prefix + "layer", arguments);
  };
  const Flows forward = run(0);
  const Flows backward = run(1);
  const Value a = forward[0].value;
  const Value b = sequences ? Reverse(backward[0].value, 1) : backward[0].value;

  Flows outputs;
  if (c.config.Mentions("merge_mode") && !c.config.Has("merge_mode")) {
    outputs = {{a, forward[0].mask}, {b, forward[0].mask}};
  } else {
    const std::string mode = c.config.Choice("merge_mode", {"concat", "sum", "ave", "mul"});
    outputs = {{mode == "concat" ? Concat({a, b}, -1)
                : mode == "mul"  ? a * b
                                 : (a + b) * (mode == "ave" ? 0.5 : 1),
                forward[0].mask}};
  }
  outputs.insert(outputs.end(), forward.begin() + 1, forward.end());
  outputs.insert(outputs.end(), backward.begin() + 1, backward.end());
  return outputs;
}

Flows TimeDistributed(LayerCall& c) {
  const Json& layer = c.config.Get("layer");
  const std::string text = DumpJson(layer);
  if (text.find("\"activity_regularizer\":{") != std::string::npos)
    Refuse(Unsupported("the layer inside it has an activity regularizer."));
  const Value x = c.input().value;
  const Value mask = c.mask();
  const auto call = [&](Value items, Value items_mask) {
    Arguments arguments;
    // A mask of the time axis alone means nothing to the layer inside.
    arguments.args.push_back(arguments.Refer({items, items_mask && items_mask.rank() > 1 ? items_mask : Value()}));
    return c.CallInner(layer, 0, "layer", arguments).at(0);
  };
  // Keras 3 calls the layer once for each step, which differs only where samples affect each other.
  if (c.dialect().keras3() && text.find("BatchNormalization") != std::string::npos) {
    if (mask) Refuse(Unsupported("it normalizes by the batch under a mask."));
    Values steps;
    for (int64_t t = 0; t < c.Extent(x, 1); ++t) steps.push_back(Unsqueeze(call(Take(x, 1, t), {}).value, {1}));
    return {{Concat(steps, 1)}};
  }
  const Dims leading = DimsOf(x, 0, 2);
  const auto merge = [&](Value v) { return v ? ReshapeTo(v, Join({Product(leading)}, DimsOf(v, 2, v.rank()))) : v; };
  const auto split = [&](Value v) { return ReshapeTo(v, Join(leading, DimsOf(v, 1, v.rank()))); };
  const Flow inner = call(merge(x), merge(mask));
  if (c.dialect().keras3()) return {{split(inner.value), PassedOn(c, mask)}};
  if (inner.mask) return {{split(inner.value), split(inner.mask)}};
  // Keras 2 keeps a step if any of its items is kept.
  return {{split(inner.value), mask ? Greater(Sum(ToFloat(mask), AxisRange(2, mask.rank())), 0) : Value()}};
}

}  // namespace

std::vector<LayerEntry> RecurrentLayers() {
  return {{"Bidirectional", Bidirectional},
          {"ConvLSTM1D", ConvLstm},
          {"ConvLSTM2D", ConvLstm},
          {"ConvLSTM3D", ConvLstm},
          {"GRU", Gru},
          {"LSTM", Lstm},
          {"SimpleRNN", SimpleRnn},
          {"TimeDistributed", TimeDistributed}};
}

}  // namespace onnx_resume::keras
