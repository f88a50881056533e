// Operations of Keras 3 whose TensorFlow namesakes take other arguments.
#include <algorithm>

#include "converters/keras/layers/layer_call.h"

namespace onnx_resume::keras {
namespace {

Value Array(LayerCall& c) { return ToFloat(c.FlowsIn(c.Argument(0, "x")).at(0).value); }

Ints AxesOrAll(LayerCall& c, Value x) {
  Ints axes = c.config.IntList("axis", AxisRange(0, x.rank()));
  for (int64_t& axis : axes) axis = Axis(axis, x.rank());
  return axes;
}

int64_t OneAxis(LayerCall& c, Value x, const char* key = "axis") {
  if (!c.config.Has(key)) Refuse(Unsupported("it has no axis, and so mixes the samples of a batch."));
  return Axis(c.config.Int(key), x.rank());
}

Flows Reduction(LayerCall& c, const std::string& op) {
  const Value x = Array(c);
  return {{Reduce(op, x, AxesOrAll(c, x), c.config.Flag("keepdims"))}};
}

Value Variance(LayerCall& c) {
  const Value x = Array(c);
  const Ints axes = AxesOrAll(c, x);
  return Mean(Square(x - Mean(x, axes, /*keep_axes=*/true)), axes, c.config.Flag("keepdims"));
}

Flows Cumsum(LayerCall& c) {
  const Value x = Array(c);
  c.config.Choice("dtype", {"float32"});
  return {{Emit("CumSum", {x, c.builder().Constant(static_cast<double>(OneAxis(c, x)), DType::kInt64)})}};
}

Flows Flip(LayerCall& c) {
  Value x = Array(c);
  for (const int64_t axis : AxesOrAll(c, x)) x = Reverse(x, axis);
  return {{x}};
}

Flows Normalize(LayerCall& c) {
  const Value x = Array(c);
  if (c.config.Int("order", 2) != 2) Refuse(Unsupported("its order is not 2."));
  const double epsilon = c.config.Number("epsilon", 1e-7);
  const Ints axes = c.config.Mentions("axis") ? AxesOrAll(c, x) : Ints{x.rank() - 1};
  return {{x / Sqrt(Max(Sum(Square(x), axes, /*keep_axes=*/true), epsilon * epsilon))}};
}

Flows PadOperation(LayerCall& c) {
  const Value x = Array(c);
  const Json& widths = c.config.Get("pad_width");
  const Json& fill = c.Argument(1, "constant_values");
  if (!widths.is_array() || std::ssize(widths) != x.rank() || !(fill.is_null() || fill.is_number()))
    Refuse(Unsupported("it does not pad by a pair of numbers for each axis, with one value."));
  Dims before;
  Dims after;
  for (const Json& sides : widths) {
    before.emplace_back(sides.at(0).get<int64_t>());
    after.emplace_back(sides.at(1).get<int64_t>());
  }
  if (c.config.Choice("mode", {"constant", "reflect"}) == "constant")
    return {{Pad(x, 0, before, after, fill.is_null() ? 0 : fill.get<double>())}};
  return {{Emit("Pad", {x, Pack(c.builder(), Join(before, after))}, {{"mode", "reflect"}})}};
}

Flows Repeat(LayerCall& c) {
  const Value x = Array(c);
  return {{RepeatEach(x, OneAxis(c, x), c.config.Count("repeats"))}};
}

Flows Roll(LayerCall& c) {
  const Value x = Array(c);
  const int64_t axis = OneAxis(c, x);
  const int64_t extent = std::max<int64_t>(c.Extent(x, axis), 1);
  const int64_t cut = (extent - c.config.Int("shift") % extent) % extent;
  return {{cut == 0 ? x : Concat({Slice(x, axis, cut, extent), Slice(x, axis, 0, cut)}, axis)}};
}

Flows Swapaxes(LayerCall& c) {
  const Value x = Array(c);
  Ints order = AxisRange(0, x.rank());
  std::swap(order[OneAxis(c, x, "axis1")], order[OneAxis(c, x, "axis2")]);
  return {{Transpose(x, order)}};
}

Flows Moveaxis(LayerCall& c) {
  const Value x = Array(c);
  return {{MoveAxis(x, OneAxis(c, x, "source"), OneAxis(c, x, "destination"))}};
}

}  // namespace

std::vector<LayerEntry> ArrayOperations() {
  return {
      {"Cumsum", Cumsum},
      {"Flip", Flip},
      {"Logsumexp", [](LayerCall& c) { return Reduction(c, "ReduceLogSumExp"); }},
      {"Moveaxis", Moveaxis},
      {"Normalize", Normalize},
      {"Pad", PadOperation},
      {"Prod", [](LayerCall& c) { return Reduction(c, "ReduceProd"); }},
      {"Repeat", Repeat},
      {"Roll", Roll},
      {"Std", [](LayerCall& c) { return Flows{{Sqrt(Variance(c))}}; }},
      {"Swapaxes", Swapaxes},
      {"Var", [](LayerCall& c) { return Flows{{Variance(c)}}; }},
  };
}

}  // namespace onnx_resume::keras
