// Recurrent layers, and packed sequences.
#include "converters/torch/aten/call.h"

namespace onnx_resume::torch::aten {
namespace {

// A packed sequence has a row for each true element of `is_present`, which is [time, batch].
struct Packing {
  static Packing FromBatchSizes(Value sizes) {
    return {Less(Iota(BuilderOf(sizes), AsDim(Take(sizes, 0, 0))), Unsqueeze(sizes, {1}))};
  }

  Value Counts(int64_t along) const { return Sum(Cast(is_present, DType::kInt64), {along}); }
  Value Pack(Value x) const {
    return Gather(ReshapeTo(x, Join({Product(DimsOf(x, 0, 2))}, DimsOf(x, 2, x.rank()))), 0,
                  TruePlaces(Flat(is_present)));
  }
  Value Unpack(Value rows) const {
    const Value spread = ScatterAdd(rows, 0, TruePlaces(Flat(is_present)), Product(DimsOf(is_present)));
    return ReshapeTo(spread, Join(DimsOf(is_present), DimsOf(rows, 1, rows.rank())));
  }

  Value is_present;
};

Results PackSequences(C c) {
  const Value x = c.Flag("batch_first") ? MoveAxis(c.x(), 0, 1) : c.x();
  const Value lengths = c.Tensor("lengths");
  c.RejectIf(lengths, Or(Less(lengths, 1), Greater(lengths, DimOf(x, 0).In(c.builder))),
             "holds a length of 0, or one beyond its sequence. Fix the data, or leave those rows out.");
  c.RejectIf(lengths, Less(Slice(lengths, 0, 0, -1), Slice(lengths, 0, 1, INT64_MAX)),
             "holds lengths that are not in falling order. Sort them, or pass enforce_sorted=False.");
  const Value times = Iota(c.builder, AsDim(Reduce("ReduceMax", lengths, {0})));
  const Packing packing{Less(Unsqueeze(times, {1}), lengths)};
  return {packing.Pack(x), packing.Counts(1)};
}

Results PadSequences(C c) {
  const Value sizes = c.Tensor("batch_sizes");
  const Dim more = (c.Extent("total_length") - DimOf(sizes, 0)).AtLeast(0);
  const Packing packing = Packing::FromBatchSizes(Pad(sizes, 0, {0}, {more}));
  const Value spread = packing.Unpack(c.PromotedX());
  const Value x =
      Where(Unsqueeze(packing.is_present, AxisRange(2, spread.rank())), spread, c.Promoted("padding_value"));
  return {c.Flag("batch_first") ? MoveAxis(x, 0, 1) : x, packing.Counts(0)};
}

// ONNX's weights for one layer: of the input, of the state, and the biases if there are any. Each has all directions.
Values LayerWeights(std::span<const Value> own, int64_t directions, const Ints& gate_order) {
  const auto stacked = [&](size_t first) {
    Values parts;
    for (size_t at = first; at < own.size(); at += own.size() / directions) {
      const Values gates = SplitInto(own[at], 0, Dims(gate_order.size(), DimOf(own[at], 0) / std::ssize(gate_order)));
      Values ordered;
      for (const int64_t gate : gate_order) ordered.push_back(gates[gate]);
      parts.push_back(Unsqueeze(Concat(ordered, 0), {0}));
    }
    return Concat(parts, 0);
  };
  return {stacked(0), stacked(1), std::ssize(own) == 4 * directions ? Concat({stacked(2), stacked(3)}, 1) : Value()};
}

Results Recurrent(C c) {
  const Values states = c.Tensors("hx");
  const Values weights = c.Tensors("params");
  const int64_t layers = c.Int("num_layers");
  const int64_t directions = 1 + c.Int("bidirectional");
  const int64_t for_each_layer = directions * (c.Flag("has_biases") ? 4 : 2);
  if (std::ssize(weights) != layers * for_each_layer)
    Refuse(Unsupported("it has a proj_size. Use a Linear layer after it."));
  const int64_t units = weights.at(1).shape().at(1);
  Node node{.op = c.op() == "lstm"  ? "LSTM"
                  : c.op() == "gru" ? "GRU"
                                    : "RNN",
            .outputs = Strings(1 + states.size()),
            .attributes = {{"hidden_size", units}, {"direction", directions == 2 ? "bidirectional" : "forward"}}};
  if (node.op == "GRU") node.attributes["linear_before_reset"] = 1;
  if (node.op == "RNN") node.attributes["activations"] = Strings(directions, c.op() == "rnn_relu" ? "Relu" : "Tanh");
  const Ints gate_order = node.op == "LSTM" ? Ints{0, 3, 1, 2} : node.op == "GRU" ? Ints{1, 0, 2} : Ints{0};
  const double rate = c.Number("dropout", 0) * c.Number("train", 0);
  const int64_t time_axis = c.Int("batch_first");
  const Packing packing = c.Has("batch_sizes") ? Packing::FromBatchSizes(c.Tensor("batch_sizes")) : Packing();
  const bool is_packed = c.Has("batch_sizes");

  Value x = MoveAxis(c.x(), time_axis, 0);
  std::vector<Values> last(states.size());
  for (int64_t layer = 0; layer < layers; ++layer) {
    x = Dropout(x, layer > 0 ? rate : 0);
    Values inputs =
        LayerWeights(std::span(weights).subspan(layer * for_each_layer, for_each_layer), directions, gate_order);
    inputs.insert(inputs.begin(), is_packed ? packing.Unpack(x) : x);
    inputs.push_back(is_packed ? Cast(packing.Counts(0), DType::kInt32) : Value());
    for (const Value state : states) inputs.push_back(Slice(state, 0, layer * directions, (layer + 1) * directions));
    const Values results = c.builder.Add(node, inputs);
    x = ReshapeTo(Transpose(results[0], {0, 2, 1, 3}), Join(DimsOf(inputs[0], 0, 2), {directions * units}));
    if (is_packed) x = packing.Pack(x);
    for (size_t i = 0; i < states.size(); ++i) last[i].push_back(results[1 + i]);
  }
  Values results = {MoveAxis(x, 0, time_axis)};
  for (const Values& parts : last) results.push_back(Concat(parts, 0));
  return results;
}

// Its `side` is "ih" for the input and "hh" for the hidden state.
Values GatesOfCell(C c, Value x, const std::string& side, int64_t count) {
  const Value weight = c.Tensor("w_" + side);
  const Value bias = c.Tensor("b_" + side);
  const Value all = Emit("Gemm", bias ? Values{x, weight, bias} : Values{x, weight}, {{"transB", 1}});
  const Dim units = DimOf(weight, 0) / count;
  return c.builder.Add({.op = "Split", .outputs = Strings(count), .attributes = {{"axis", 1}}},
                       {all, Pack(c.builder, Dims(count, units))});
}

// PyTorch's own decompositions of the cells change views in place, which takes ten times the nodes.
Value GruCell(C c) {
  const Value h = c.Tensor("hx");
  const Values own = GatesOfCell(c, c.x(), "ih", 3);
  const Values recurrent = GatesOfCell(c, h, "hh", 3);
  const Value candidate = Tanh(own[2] + recurrent[2] * Sigmoid(own[0] + recurrent[0]));
  return (h - candidate) * Sigmoid(own[1] + recurrent[1]) + candidate;
}

Results LstmCell(C c) {
  const Values state = c.Tensors("hx");
  Values gates = GatesOfCell(c, c.x(), "ih", 4);
  std::ranges::transform(gates, GatesOfCell(c, state.at(0), "hh", 4), gates.begin(), std::plus());
  const Value cell = Sigmoid(gates[1]) * state.at(1) + Sigmoid(gates[0]) * Tanh(gates[2]);
  return {Sigmoid(gates[3]) * Tanh(cell), cell};
}

}  // namespace

Operators SequenceOperators() {
  return {
      {"lstm gru rnn_tanh rnn_relu", Recurrent},
      {"gru_cell", GruCell},
      {"lstm_cell", LstmCell},
      {"_pack_padded_sequence", PackSequences},
      {"_pad_packed_sequence", PadSequences},
  };
}

}  // namespace onnx_resume::torch::aten
