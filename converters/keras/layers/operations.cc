// Operations on tensors between layers: keras.ops, Python's operators, and the TensorFlow functions that match them.
#include "converters/keras/layers/operations.h"

#include <algorithm>
#include <numbers>

namespace onnx_resume::keras {
namespace {

using C = LayerCall&;

// A Keras 3 operation has its settings in its config, and a TensorFlow function among its arguments.
const Json& Setting(C c, size_t position, std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) {
    if (c.config.Has(key)) return c.config.Get(key);
    if (c.keywords.Has(key)) return c.keywords.Get(key);
  }
  return c.Argument(position, "");
}

Ints IntsOf(const Json& json) { return json.is_array() ? json.get<Ints>() : Ints{json.get<int64_t>()}; }

Value ValueOf(C c, const Json& json, DType constant_type = DType::kFloat32) {
  const Flows flows = c.FlowsIn(json);
  return flows.size() == 1 && !json.is_array() ? flows[0].value
                                               : c.builder().Constant(TensorFromJson(json, constant_type));
}

Value First(C c) { return ValueOf(c, Setting(c, 0, {"x", "x1"})); }
Value Second(C c) { return ValueOf(c, Setting(c, 1, {"y", "x2", "b"})); }
int64_t AxisOr(C c, int64_t fallback) {
  if (c.config.Mentions("axis")) return c.config.Int("axis");
  return Setting(c, 1, {"axis"}).is_null() ? fallback : Setting(c, 1, {"axis"}).get<int64_t>();
}

// Everything is computed in float32, which holds ids and masks exactly too.
template <Value (*kApply)(Operand, Operand)>
Flows Binary(C c) {
  return {{kApply(ToFloat(First(c)), ToFloat(Second(c)))}};
}

template <Value (*kApply)(Value)>
Flows Unary(C c) {
  return {{kApply(ToFloat(First(c)))}};
}

template <Value (*kApply)(Value, Value)>
Flows Logical(C c) {
  return {{kApply(Cast(First(c), DType::kBool), Cast(Second(c), DType::kBool))}};
}

Value NotEqual(Operand a, Operand b) { return Not(Equal(a, b)); }
Value GreaterEqual(Operand a, Operand b) { return LessOrEqual(b, a); }
Value SquaredDifference(Operand a, Operand b) { return Square(a - b); }

Value Reduced(C c, const std::string& op, Value x) {
  const Json& axis = Setting(c, 1, {"axis"});
  c.config.Ignore({"keepdims"});
  return Reduce(op, ToFloat(x), axis.is_null() ? AxisRange(0, x.rank()) : IntsOf(axis),
                Setting(c, 2, {"keepdims"}) == true);
}

Flows Activation(C c, const std::string& name) {
  const Value x = ToFloat(First(c));
  return {{FindEntry(Activations(), name)->apply(x, c.dialect()), {}, name == "sigmoid" ? x : Value()}};
}

Flows SoftmaxOperation(C c) {
  const Value x = First(c);
  const int64_t axis = Axis(AxisOr(c, -1), x.rank());
  return {{Softmax(x, axis), {}, c.dialect().keras3() || axis == x.rank() - 1 ? x : Value()}};
}

Flows Gelu(C c) {
  const Value x = First(c);
  if (Setting(c, 1, {"approximate"}) != true) return Activation(c, "gelu");
  return {{0.5 * x * (1 + Tanh((x + 0.044715 * x * Square(x)) * (std::numbers::sqrt2 * std::numbers::inv_sqrtpi)))}};
}

Flows Joined(C c, bool stack) {
  const int64_t axis = AxisOr(c, 0);
  Values parts;
  for (const Json& part : Setting(c, 0, {"values", "xs"}))
    parts.push_back(stack ? Unsqueeze(ToFloat(ValueOf(c, part)), {axis}) : ToFloat(ValueOf(c, part)));
  return {{Concat(parts, axis)}};
}

Flows ReshapeOperation(C c) {
  const Value x = First(c);
  const Ints target = IntsOf(Setting(c, 1, {"newshape", "shape"}));
  // With the batch axis first, -1 is the batch itself whenever the other extents multiply to the same.
  const Dim rest = Product(DimsOf(x, 1, x.rank()));
  const bool keeps_batch = !target.empty() && target[0] == -1 && rest.known() && rest.number() == -ElementCount(target);
  Dims dims;
  for (const int64_t extent : target)
    dims.push_back(extent >= 0 ? extent : keeps_batch ? DimOf(x, 0) : Product(DimsOf(x)) / -ElementCount(target));
  return {{ReshapeTo(x, dims)}};
}

Flows TransposeOperation(C c) {
  const Value x = First(c);
  const Json& given = Setting(c, 1, {"axes", "perm"});
  Ints order = given.is_null() ? AxisRange(0, x.rank()) : IntsOf(given);
  if (given.is_null()) std::ranges::reverse(order);
  for (int64_t& axis : order) axis = Axis(axis, x.rank());
  return {{Transpose(x, order)}};
}

Flows SqueezeOperation(C c) {
  const Value x = First(c);
  const Json& given = Setting(c, 1, {"axis"});
  Ints ones = AxisRange(0, x.rank());
  std::erase_if(ones, [&](int64_t axis) { return x.shape()[axis] != 1; });
  return {{Squeeze(x, given.is_null() ? ones : IntsOf(given))}};
}

Flows Split(C c) {
  const Value x = First(c);
  const Json& sections = Setting(c, 1, {"indices_or_sections"});
  const int64_t axis = c.config.Int("axis", 0);
  const int64_t extent = c.Extent(x, axis);
  Ints bounds = IntsOf(sections);
  if (!sections.is_array()) {
    bounds = AxisRange(1, bounds[0]);
    for (int64_t& bound : bounds) bound *= extent / sections.get<int64_t>();
  }
  bounds.push_back(extent);
  Flows parts;
  for (int64_t begin = 0; const int64_t end : bounds) parts.push_back({Slice(x, axis, std::exchange(begin, end), end)});
  return parts;
}

// Integers, slices, new axes and an ellipsis.
Flows GetItem(C c) {
  Value x = First(c);
  const Json& given = Setting(c, 1, {"key", "slice_spec"});
  const Json key = given.is_array() ? given : Json::array({given});
  if (!c.FlowsIn(key).empty()) Refuse(Unsupported("it indexes by a tensor."));
  const auto is_ellipsis = [](const Json& item) { return TextMember(item, "class_name") == "__ellipsis__"; };
  int64_t axis = 0;
  for (auto item = key.begin(); item != key.end(); ++item) {
    if (item->is_null()) {
      x = Unsqueeze(x, {axis++});
    } else if (item->is_number_integer()) {
      x = Take(x, axis, *item);
    } else if (is_ellipsis(*item)) {
      axis = x.rank() - std::count_if(item + 1, key.end(), [](const Json& later) { return !later.is_null(); });
    } else {
      Config slice(item->contains("config") ? item->at("config") : *item);
      const int64_t step = slice.Int("step", 1);
      const bool whole = step == 1 && !slice.Has("start") && !slice.Has("stop");
      if (!whole)
        x = Slice(x, axis, slice.Int("start", step > 0 ? 0 : -1), slice.Int("stop", step > 0 ? INT32_MAX : INT32_MIN),
                  step);
      ++axis;
    }
  }
  return {{x}};
}

Flows CastOperation(C c) {
  const Json& given = Setting(c, 1, {"dtype"});
  c.config.Ignore({"sparse", "ragged"});
  if (given.is_null()) return {{First(c)}};
  const DType dtype = DTypeFromName(given.get<std::string>());
  if (dtype == DType::kUnknown) Refuse(Unsupported("it casts to ", DumpJson(given), "."));
  return {{Cast(First(c), IsFloat(dtype) ? DType::kFloat32 : dtype)}};
}

Flows BroadcastTo(C c) {
  const Value x = First(c);
  Dims dims;
  for (const Json& extent : Setting(c, 1, {"shape"})) dims.emplace_back(extent.is_null() ? 1 : extent.get<int64_t>());
  return {{ExpandTo(x, dims)}};
}

Flows EinsumOperation(C c) {
  Values operands;
  for (size_t i = 0; i < c.arguments().args.size(); ++i) operands.push_back(ToFloat(ValueOf(c, c.Argument(i, ""))));
  return {{Einsum(c.config.Text("subscripts"), operands)}};
}

Flows Clip(C c) {
  return {{Clamp(First(c), ValueOf(c, Setting(c, 1, {"x_min", "clip_value_min"})),
                 ValueOf(c, Setting(c, 2, {"x_max", "clip_value_max"})))}};
}

Flows WhereOperation(C c) {
  const Value then = ToFloat(ValueOf(c, Setting(c, 1, {"x", "x1"})));
  return {{Where(Cast(ValueOf(c, c.Argument(0, "condition")), DType::kBool), then,
                 ToFloat(ValueOf(c, Setting(c, 2, {"y", "x2"}))))}};
}

// Those that TensorFlow's functions of the same names match.
const std::vector<LayerEntry>& SharedOperations() {
  static const std::vector<LayerEntry> operations = {
      {"Abs", Unary<Abs>},
      {"Absolute", Unary<Abs>},
      {"Add", Binary<operator+ >},
      {"All", [](C c) { return Flows{{Greater(Reduced(c, "ReduceMin", Cast(First(c), DType::kBool)), 0)}}; }},
      {"Any", [](C c) { return Flows{{Greater(Reduced(c, "ReduceMax", Cast(First(c), DType::kBool)), 0)}}; }},
      {"BroadcastTo", BroadcastTo},
      {"Cast", CastOperation},
      {"Clip", Clip},
      {"Concatenate", [](C c) { return Joined(c, /*stack=*/false); }},
      {"ConvertToTensor", CastOperation},
      {"Cos", Unary<Cos>},
      {"Divide", Binary<operator/ >},
      {"Einsum", EinsumOperation},
      {"Equal", Binary<Equal>},
      {"Exp", Unary<Exp>},
      {"ExpandDims", [](C c) { return Flows{{Unsqueeze(First(c), IntsOf(Setting(c, 1, {"axis"})))}}; }},
      {"Gelu", Gelu},
      {"GetItem", GetItem},
      {"Greater", Binary<Greater>},
      {"GreaterEqual", Binary<GreaterEqual>},
      {"Less", Binary<Less>},
      {"LessEqual", Binary<LessOrEqual>},
      {"Log", Unary<Log>},
      {"LogicalAnd", Logical<And>},
      {"LogicalNot", [](C c) { return Flows{{Not(Cast(First(c), DType::kBool))}}; }},
      {"LogicalOr", Logical<Or>},
      {"LogSoftmax", [](C c) { return Flows{{LogSoftmax(First(c), AxisOr(c, -1))}}; }},
      {"Matmul", [](C c) { return Flows{{MatMul(ToFloat(First(c)), ToFloat(Second(c)))}}; }},
      {"Max", [](C c) { return Flows{{Reduced(c, "ReduceMax", First(c))}}; }},
      {"Maximum", Binary<Max>},
      {"Mean", [](C c) { return Flows{{Reduced(c, "ReduceMean", First(c))}}; }},
      {"Min", [](C c) { return Flows{{Reduced(c, "ReduceMin", First(c))}}; }},
      {"Minimum", Binary<Min>},
      {"Multiply", Binary<operator*>},
      {"Negative", Unary<(operator-)>},
      {"NotEqual", Binary<NotEqual>},
      {"OnesLike", [](C c) { return Flows{{FullLike(ToFloat(First(c)), 1)}}; }},
      {"Power", Binary<Pow>},
      {"Relu", Unary<Relu>},
      {"Relu6", [](C c) { return Activation(c, "relu6"); }},
      {"Reshape", ReshapeOperation},
      {"Sigmoid", [](C c) { return Activation(c, "sigmoid"); }},
      {"Silu", [](C c) { return Activation(c, "silu"); }},
      {"Sin", [](C c) { return Flows{{Emit("Sin", {ToFloat(First(c))})}}; }},
      {"Softmax", SoftmaxOperation},
      {"Softplus", Unary<Softplus>},
      {"Split", Split},
      {"Sqrt", Unary<Sqrt>},
      {"Square", Unary<Square>},
      {"SquaredDifference", Binary<SquaredDifference>},
      {"Squeeze", SqueezeOperation},
      {"Stack", [](C c) { return Joined(c, /*stack=*/true); }},
      {"StopGradient", Unary<StopGradient>},
      {"Subtract", Binary<(operator-)>},
      {"Sum", [](C c) { return Flows{{Reduced(c, "ReduceSum", First(c))}}; }},
      {"Tanh", Unary<Tanh>},
      {"Transpose", TransposeOperation},
      {"TrueDivide", Binary<operator/ >},
      {"Where", WhereOperation},
      {"ZerosLike", [](C c) { return Flows{{FullLike(ToFloat(First(c)), 0)}}; }},
  };
  return operations;
}

}  // namespace

const std::vector<LayerEntry>& Operations() {
  static const std::vector<LayerEntry> all = [] {
    std::vector<LayerEntry> operations = ArrayOperations();
    std::ranges::copy(SharedOperations(), std::back_inserter(operations));
    std::ranges::sort(operations, {}, &LayerEntry::name);
    return operations;
  }();
  return all;
}

LayerEntry OperationOfFunction(const std::string& function) {
  static const std::map<std::string, std::string> other_names = {
      {"clipbyvalue", "clip"}, {"concat", "concatenate"}, {"pow", "power"},       {"reduceall", "all"},
      {"reduceany", "any"},    {"reducemax", "max"},      {"reducemean", "mean"}, {"reducemin", "min"},
      {"reducesum", "sum"},    {"truediv", "divide"},     {"ne", "notequal"},     {"eq", "equal"}};

  std::string name = Folded(function.substr(function.rfind('.') + 1));
  if (other_names.contains(name)) name = other_names.at(name);

  const auto entry = std::ranges::find_if(SharedOperations(),
                                          [&](const LayerEntry& operation) { return Folded(operation.name) == name; });
  // tf.split and tf.einsum take their arguments in another order or sense.
  if (entry == SharedOperations().end() || name == "split" || name == "einsum")
    Refuse(Unsupported("there is no support for the function tf.", function, "."));
  return *entry;
}

Flows TensorFlowOperation(LayerCall& call) {
  const LayerEntry entry = OperationOfFunction(call.config.Text("function"));
  for (const char* flag : {"transpose_a", "transpose_b", "adjoint_a", "adjoint_b", "conjugate"})
    call.keywords.RequireOff({flag});
  return entry.build(call);
}

}  // namespace onnx_resume::keras
