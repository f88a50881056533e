#include "onnx_ext/lower/portable_forms.h"

#include <algorithm>
#include <cfloat>
#include <numbers>
#include <numeric>

#include "base/registry.h"
#include "onnx_ext/expansion/plain_forms.h"

namespace onnx_resume::portable {
namespace {

Value Plain(O o) {
  const Values plain = InPlainForm(o.node, o.in);
  return plain.empty() ? Value() : plain[0];
}

// The logarithm of 1 + e keeps the digits of a small e.
Value StableSoftplus(O o) {
  const Value e = Exp(-Abs(o.x));
  return Max(o.x, 0) + Where(Less(e, 1e-2), e * (1 - e * (0.5 - e * (1.0 / 3))), Log(1 + e));
}

Value ExponentialBelowZero(Value x, double alpha) { return Where(Greater(x, 0), x, (Exp(Min(x, 0)) - 1) * alpha); }

// The sine of x + `half_turns` * pi. A GPU's own may have only three digits.
Value ShiftedSine(Value x, double half_turns) {
  const Value turns = Floor(x * std::numbers::inv_pi + (half_turns + 0.5));
  const Value shift = turns - half_turns;
  // In parts, of which the first two give exact products.
  constexpr double kHigh = 3.140625;
  constexpr double kMiddle = 0x1.fb4p-11;
  const Value rest = x - shift * kHigh - shift * kMiddle - shift * (std::numbers::pi - kHigh - kMiddle);
  const int last_power = x.dtype() == DType::kFloat64 ? 21 : 13;
  Value series = 1 - Square(rest) * (1.0 / (last_power * (last_power - 1)));
  for (int power = last_power - 2; power > 1; power -= 2)
    series = 1 - Square(rest) * series * (1.0 / (power * (power - 1)));
  return rest * series * (1 - (turns - Floor(turns * 0.5) * 2) * 2);
}

// A staircase must fall at its step, and a GPU's quotient may be a little off.
Value WholeQuotient(O o) {
  const BuiltNode* quotient = MadeBy(o.x, "Div");
  const Tensor* divisor = quotient ? o.builder().ConstantOf(quotient->in[1]) : nullptr;
  if (!divisor || o.x.rank() > 0 || divisor->Item() < 1 || divisor->Item() != std::floor(divisor->Item())) return {};
  const double sign = o.node.op == "Ceil" ? -1 : 1;
  const Value dividend = quotient->in[0] * sign;
  const Value nearest = Floor(dividend * (1 / divisor->Item()) + 0.5);
  return (nearest - Indicator(Less(dividend, nearest * divisor->Item()), o.x)) * sign;
}

Value RoundToEven(O o) {
  const Value down = Floor(o.x);
  const Value is_odd = Less(Floor(down * 0.5) * 2, down);
  return down + Indicator(Or(Greater(o.x - down, 0.5), And(Equal(o.x - down, 0.5), is_odd)), o.x);
}

Value LogOfSoftmax(O o) {
  const Ints axis = {o.node.Int("axis", -1)};
  const Value shifted = o.x - Reduce("ReduceMax", o.x, axis, /*keep_axes=*/true);
  return shifted - Log(Reduce("ReduceSum", Exp(shifted), axis, /*keep_axes=*/true));
}

Value OfSameAxes(O o, const char* op, Value x, int64_t keep_axes) {
  Values inputs = o.in;
  inputs[0] = x;
  Node node{op, "", {}, {}, o.node.attributes};
  node.attributes["keepdims"] = keep_axes;
  const Values plain = InPlainForm(node, inputs);
  return plain.empty() ? Value() : plain[0];
}

Value LogOfSumOfExponentials(O o) {
  const int64_t keep_axes = o.node.Int("keepdims", 1);
  if (!OfSameAxes(o, "ReduceMax", o.x, 1)) return {};
  const auto largest = [&](int64_t keep) { return Clamp(OfSameAxes(o, "ReduceMax", o.x, keep), -FLT_MAX, FLT_MAX); };
  return Log(OfSameAxes(o, "ReduceSum", Exp(o.x - largest(1)), keep_axes)) + largest(keep_axes);
}

// A gradient is summed over the axes along which its operand turns out to be broadcast. Each such axis is split into
// its copies and the operand's own extent, and the copies are summed.
Value SumOverComputedAxes(O o) {
  const BuiltNode* listed = o.in.size() > 1 ? MadeBy(o.in[1], "Squeeze") : nullptr;
  const BuiltNode* found = listed ? MadeBy(listed->in[0], "NonZero") : nullptr;
  if (!found || o.node.Int("keepdims", 1) == 0) return {};
  if (const Tensor* flags = o.builder().ConstantOf(found->in[0])) {
    Ints axes = AxisRange(0, flags->count());
    std::erase_if(axes, [set = flags->ToInts()](int64_t axis) { return set[axis] == 0; });
    return Reduce("ReduceSum", o.x, axes, /*keep_axes=*/true);
  }
  const BuiltNode* is_one = MadeBy(found->in[0], "Equal");
  const BuiltNode* shape = is_one ? MadeBy(is_one->in[0], "Shape") : nullptr;
  if (!shape || !shape->attributes.empty() || shape->in[0].rank() != o.x.rank()) return {};
  const Value operand = shape->in[0];
  Value sum = o.x;
  Dims dims = DimsOf(o.x);
  for (int64_t axis = 0; axis < operand.rank(); ++axis) {
    if (operand.shape()[axis] == o.x.shape()[axis] || operand.shape()[axis] > 1) continue;
    const Dim own = DimOf(operand, axis);
    const Dim before = Product({dims.begin(), dims.begin() + axis});
    const Dim rest = own * Product({dims.begin() + axis + 1, dims.end()});
    sum = Reduce("ReduceSum", ReshapeTo(sum, {before, std::exchange(dims[axis], own) / own, rest}), {1});
  }
  return ReshapeTo(sum, dims);
}

Value RunningSum(O o) {
  if (!o.Constant(1)) return {};
  const int64_t axis = Axis(o.Constant(1)->ToInts().at(0), o.x.rank());
  const bool is_reversed = o.node.Int("reverse") != 0;
  const bool is_exclusive = o.node.Int("exclusive") != 0;
  const Dim length = DimOf(o.x, axis);
  Value sum = IsFloat(o.x.dtype()) ? o.x : ToFloat(o.x);
  if (!length.known()) {
    const Value to = ToFloat(Iota(o.builder(), length)) * (is_reversed ? -1 : 1);
    const Value counts = Less(Unsqueeze(to, {1}), is_exclusive ? to : to + 1);
    sum = MatMul(Unsqueeze(MoveAxis(sum, axis, -1), {0}), Indicator(counts, sum));
    return Cast(MoveAxis(Squeeze(sum, {0}), -1, axis), o.x.dtype());
  }
  const auto shifted = [&](int64_t by) { return Pad(sum, axis, {is_reversed ? -by : by}, {is_reversed ? by : -by}); };
  if (is_exclusive) sum = length.number() > 1 ? shifted(1) : FullLike(sum, 0);
  for (int64_t by = 1; by < length.number(); by *= 2) sum = sum + shifted(by);
  return Cast(sum, o.x.dtype());
}

Value Triangle(O o) {
  const auto numbers = [&](int64_t axis) { return ToFloat(Iota(o.builder(), DimOf(o.x, axis))); };
  Value diagonal = Unsqueeze(numbers(-2), {1});
  if (o.in.size() > 1 && o.in[1]) diagonal = diagonal + ToFloat(o.in[1]);
  const Value is_kept =
      o.node.Int("upper", 1) != 0 ? LessOrEqual(diagonal, numbers(-1)) : LessOrEqual(numbers(-1), diagonal);
  return Select(is_kept, o.x, o.builder().Constant(0, o.x.dtype()));
}

Value Tiled(O o) {
  Value tiled = o.x;
  Dims dims = DimsOf(o.x);
  for (int64_t axis = 0; axis < o.x.rank(); ++axis) {
    const Dim copies =
        o.Constant(1) ? Dim(o.Constant(1)->ToInts().at(axis)) : Dim(Slice(o.in.at(1), 0, axis, axis + 1));
    if (copies.known() && copies.number() == 1) continue;
    Dims split = dims;
    split.insert(split.begin() + axis, copies);
    dims[axis] = dims[axis] * copies;
    tiled = ReshapeTo(ExpandTo(Unsqueeze(tiled, {axis}), split), dims);
  }
  return tiled;
}

Value BlocksToSpace(O o) {
  const int64_t block = o.node.Int("blocksize");
  const Dims d = DimsOf(o.x);
  const Dim channels = d.at(1) / (block * block);
  const Value moved =
      o.node.Get<std::string>("mode") == "CRD"
          ? Transpose(ReshapeTo(o.x, {d[0], channels, block, block, d.at(2), d.at(3)}), {0, 1, 4, 2, 5, 3})
          : Transpose(ReshapeTo(o.x, {d[0], block, block, channels, d.at(2), d.at(3)}), {0, 3, 4, 1, 5, 2});
  return ReshapeTo(moved, {d[0], channels, d[2] * block, d[3] * block});
}

Value Filled(O o) {
  const Tensor fill = o.node.Get("value", Tensor::Scalar(DType::kFloat32, 0));
  return Emit("Expand", {o.builder().Constant(fill.Reshaped({})), o.x});
}

Value Flattened(O o) {
  const int64_t axis = o.node.Int("axis", 1) + (o.node.Int("axis", 1) < 0 ? o.x.rank() : 0);
  return ReshapeTo(o.x, {Product(DimsOf(o.x, 0, axis)), Product(DimsOf(o.x, axis, o.x.rank()))});
}

// Runtimes replace it with zeros, but a loss scale needs it to find NaN and infinity.
Value TimesZero(O o) {
  const Tensor* factor = o.Constant(1);
  return factor && factor->shape().empty() && IsFloat(o.x.dtype()) && factor->Item() == 0 ? o.x - o.x : Value();
}

// Not every runtime crops by a negative amount.
Value CropBySlices(O o) {
  if ((o.in.size() > 3 && o.in[3]) || o.node.Get<std::string>("mode", "constant") != "constant") return {};
  Values inputs = o.in;
  if (!o.Constant(1)) {
    if (MadeBy(o.in.at(1), "Max")) return {};
    const Value cut = (inputs[1] = Max(o.in[1], 0)) - o.in[1];
    const Value padded = Emit("Pad", inputs);
    const int64_t rank = o.x.rank();
    const Value starts = Slice(cut, 0, 0, rank);
    const Value ends = Emit("Shape", {padded}) - Slice(cut, 0, rank, 2 * rank);
    return Emit("Slice", {padded, starts, ends, o.builder().Constant(AxisRange(0, rank))});
  }
  Ints pads = o.Constant(1)->ToInts();
  if (std::ranges::all_of(pads, [](int64_t amount) { return amount >= 0; })) return {};
  const Ints given = pads;
  for (int64_t& amount : pads) amount = std::max<int64_t>(amount, 0);
  inputs[1] = o.builder().Constant(pads);
  Value result = pads == Ints(pads.size(), 0) ? o.x : Emit("Pad", inputs);
  for (int64_t axis = 0; axis < o.x.rank(); ++axis) {
    const int64_t after = given[axis + o.x.rank()];
    if (given[axis] < 0 || after < 0)
      result = Slice(result, axis, pads[axis] - given[axis], after < 0 ? after : INT32_MAX);
  }
  return result;
}

// tract fails on a stride that follows a reshape.
Value StrideByGather(O o) {
  const bool is_list = o.x.rank() == 1 && o.x.dtype() == DType::kInt64;
  if (is_list || !o.Constant(3) || !o.Constant(4)) return {};
  const Ints axes = o.Constant(3)->ToInts();
  const Ints steps = o.Constant(4)->ToInts();
  if (steps == Ints(steps.size(), 1)) return {};
  Value result = o.x;
  for (int64_t i = 0; i < std::ssize(axes); ++i) {
    const auto bound = [&](size_t input) {
      return o.Constant(input) ? Dim(o.Constant(input)->ToInts().at(i))
                               : Dim(Cast(Slice(o.in[input], 0, i, i + 1), DType::kInt64));
    };
    result =
        steps[i] == 1
            ? Slice(result, axes[i], bound(1), bound(2))
            : Emit("Gather", {result, Slice(Iota(o.builder(), DimOf(o.x, axes[i])), 0, bound(1), bound(2), steps[i])},
                   {{"axis", axes[i]}});
  }
  return result;
}

// WebGPU mixes up two such nodes that broadcast in different ways.
Value LogicInFloats(O o) {
  const std::optional<Shape>& other = o.builder().TypeOf(o.in.at(1)).shape;
  if (o.x.dtype() != DType::kBool || !other || other->empty() || o.x.rank() == 0 || *other == o.x.shape()) return {};
  if (o.node.op == "Equal") return Equal(ToFloat(o.x), ToFloat(o.in[1]));
  return Less(o.node.op == "And" ? 1.5 : 0.5, ToFloat(o.x) + ToFloat(o.in[1]));
}

// A Pad that wraps, or that crops and does not fill with a constant, which few runtimes have.
Value PadByGather(O o) {
  const auto mode = o.node.Get<std::string>("mode", "constant");
  if (mode == "constant" || !o.Constant(1)) return {};
  const Ints pads = o.Constant(1)->ToInts();
  if (mode != "wrap" && std::ranges::min(pads) >= 0) return {};
  Value result = o.x;
  for (int64_t axis = 0; axis < o.x.rank(); ++axis) {
    const int64_t before = pads.at(axis);
    const int64_t after = pads.at(axis + o.x.rank());
    if (before == 0 && after == 0) continue;
    const Dim kept = DimOf(o.x, axis) + std::min<int64_t>(before, 0) + std::min<int64_t>(after, 0);
    const Value count = ScalarOf(o.builder(), kept, DType::kFloat32);
    Value places = ToFloat(Iota(o.builder(), DimOf(o.x, axis) + before + after)) -
                   static_cast<double>(std::max<int64_t>(before, 0));
    const auto modulo = [&](Value period) { return places - Floor((places + 0.5) / period) * period; };
    places = mode == "wrap"      ? modulo(count)
             : mode == "reflect" ? count - 1 - Abs(modulo(Max(2 * count - 2, 1)) - (count - 1))
                                 : Clamp(places, 0, count - 1);
    result = Emit("Gather", {result, Cast(places - static_cast<double>(std::min<int64_t>(before, 0)), DType::kInt64)},
                  {{"axis", axis}});
  }
  return result;
}

// For all axes, and not of int64, which tract takes for sizes.
Value PlainPad(O o) {
  Values inputs = o.in;
  if (const Tensor* axes = o.Constant(3); axes && o.Constant(1)) {
    Ints pads(2 * o.x.rank(), 0);
    const Ints given = o.Constant(1)->ToInts();
    for (size_t i = 0; const int64_t axis : axes->ToInts()) {
      pads[Axis(axis, o.x.rank())] = given.at(i);
      pads[Axis(axis, o.x.rank()) + o.x.rank()] = given.at(i++ + axes->count());
    }
    return Emit("Pad", {o.x, o.builder().Constant(pads), o.in[2]}, o.node.attributes);
  }
  if (const Value gathered = PadByGather(o)) return gathered;
  if (o.x.dtype() != DType::kInt64) return CropBySlices(o);
  for (size_t i = 0; i < inputs.size(); i += 2) inputs[i] = inputs[i] ? ToFloat(inputs[i]) : Value();
  return Cast(Emit("Pad", inputs, o.node.attributes), DType::kInt64);
}

// tract gives it the sign of the dividend.
Value Remainder(O o) {
  if (IsFloat(o.x.dtype())) return {};
  const Value divisor = o.in.at(1);
  const Value rest = o.x - o.x / divisor * divisor;
  if (o.node.Int("fmod") != 0) return rest;
  return rest + divisor * Indicator(Less(ToFloat(rest) * ToFloat(divisor), 0), rest);
}

// Attention asks so whether a query sees nothing. For some runtimes, no maximum is below the least float.
Value IsAboveMinusInfinity(Value x, Value other) {
  const BuiltNode* maximum = MadeBy(x, "ReduceMax");
  const Tensor* known = BuilderOf(x).ConstantOf(other);
  if (!maximum || !known || !known->shape().empty() || known->Item() != -INFINITY) return {};
  Values inputs = maximum->in;
  inputs[0] = ToFloat(Not(Equal(inputs[0], other)));
  return Greater(Emit("ReduceMax", inputs, maximum->attributes), 0);
}

Value Equality(O o) {
  const Value is_above = IsAboveMinusInfinity(o.x, o.in.at(1));
  return is_above ? Not(is_above) : LogicInFloats(o);
}

Value OfSeveral(O o) { return o.in.size() == 2 && o.node.op != "Sum" ? Value() : Plain(o); }

Values Parts(O o) {
  if (o.in.size() > 1 && o.in[1] && o.Constant(1)) return InPlainForm(o.node, o.in);
  const int64_t axis = o.node.Int("axis");
  const auto count = std::ssize(o.node.outputs);
  Values parts;
  for (Dim end = 0; std::ssize(parts) < count;) {
    const Dim size = o.in.size() > 1 && o.in[1] ? Dim(Slice(o.in[1], 0, std::ssize(parts), std::ssize(parts) + 1))
                                                : (DimOf(o.x, axis) + (count - 1)) / count;
    const Dim begin = std::exchange(end, end + size);
    parts.push_back(Slice(o.x, axis, begin, end));
  }
  return parts;
}

struct Form {
  std::string_view name;
  Value (*build)(O);
};

const std::vector<Form>& Forms() {
  static const std::vector<Form> forms = {
      {"And", LogicInFloats},
      {"Ceil", WholeQuotient},
      {"Celu", [](O o) { return ExponentialBelowZero(o.x / o.Float("alpha", 1), 1) * o.Float("alpha", 1); }},
      {"Clip", Plain},
      {"ConstantOfShape", Filled},
      {"Conv", WithChannelsInFours},
      {"ConvTranspose", TransposedAsConvolution},
      {"Cos", [](O o) { return ShiftedSine(o.x, 0.5); }},
      {"Cosh", [](O o) { return (Exp(o.x) + Exp(-o.x)) * 0.5; }},
      {"CumSum", RunningSum},
      {"DepthToSpace", BlocksToSpace},
      {"Einsum", EinsumByProducts},
      {"Elu", [](O o) { return ExponentialBelowZero(o.x, o.Float("alpha", 1)); }},
      {"Equal", Equality},
      {"Flatten", Flattened},
      {"Floor", WholeQuotient},
      {"GlobalAveragePool", [](O o) { return Mean(o.x, AxisRange(2, o.x.rank()), /*keep_axes=*/true); }},
      {"GlobalMaxPool", [](O o) { return Reduce("ReduceMax", o.x, AxisRange(2, o.x.rank()), /*keep_axes=*/true); }},
      {"Greater", [](O o) { return Less(o.in.at(1), o.x); }},
      {"GreaterOrEqual", Plain},
      {"HardSigmoid", [](O o) { return Clamp(o.x * o.Float("alpha", 0.2F) + o.Float("beta", 0.5F), 0, 1); }},
      {"IsNaN", Plain},
      {"LeakyRelu", [](O o) { return Where(Less(o.x, 0), o.x * o.Float("alpha", 0.01F), o.x); }},
      {"Less", [](O o) { return IsAboveMinusInfinity(o.in.at(1), o.x); }},
      {"LogSoftmax", LogOfSoftmax},
      {"Max", OfSeveral},
      {"Mean",
       [](O o) {
         return std::accumulate(o.in.begin() + 1, o.in.end(), o.x, std::plus<>()) / static_cast<double>(o.in.size());
       }},
      {"Min", OfSeveral},
      {"Mod", Remainder},
      {"Mul", TimesZero},
      {"Or", LogicInFloats},
      {"PRelu", [](O o) { return Where(Less(o.x, 0), o.x * o.in.at(1), o.x); }},
      {"Pad", PlainPad},
      {"Reciprocal", Plain},
      {"ReduceL1", Plain},
      {"ReduceL2", Plain},
      {"ReduceLogSumExp", LogOfSumOfExponentials},
      {"ReduceSum", SumOverComputedAxes},
      {"ReduceSumSquare", Plain},
      {"Resize", ResizeByProducts},
      {"Round", RoundToEven},
      {"ScatterElements", UnpoolWithoutIndices},
      {"Selu",
       [](O o) { return ExponentialBelowZero(o.x, o.Float("alpha", 1.67326319F)) * o.Float("gamma", 1.05070102F); }},
      {"Sign", [](O o) { return Indicator(Greater(o.x, 0), o.x) - Indicator(Less(o.x, 0), o.x); }},
      {"Sin", [](O o) { return ShiftedSine(o.x, 0); }},
      {"Sinh", [](O o) { return Tanh(o.x) * Emit("Cosh", {o.x}); }},
      {"Size", [](O o) { return ScalarOf(o.builder(), Product(DimsOf(o.x)), DType::kInt64); }},
      {"Slice", StrideByGather},
      {"Softplus", StableSoftplus},
      {"Softsign", [](O o) { return o.x / (1 + Abs(o.x)); }},
      {"Sum", OfSeveral},
      {"Tan", [](O o) { return Emit("Sin", {o.x}) / Cos(o.x); }},
      {"ThresholdedRelu", [](O o) { return Where(Greater(o.x, o.Float("alpha", 1)), o.x, 0); }},
      {"Tile", Tiled},
      {"Trilu", Triangle},
      {"Xor", [](O o) { return And(Or(o.x, o.in.at(1)), Not(And(o.x, o.in[1]))); }},
  };
  return forms;
}

}  // namespace

Values InPortableForm(const Node& node, const Values& inputs) {
  if (!node.domain.empty() || inputs.empty() || !inputs[0] || !BuilderOf(inputs[0]).TypeOf(inputs[0]).shape) return {};
  const Original original{node, inputs, inputs[0]};
  if (node.op == "Split") return Parts(original);
  const Form* form = FindEntry(Forms(), node.op);
  const Value result = form ? form->build(original) : Value();
  return result ? Values{result} : Values();
}

}  // namespace onnx_resume::portable
