#include <algorithm>

#include "converters/keras/layers/layer_call.h"
#include "converters/keras/model/regularizers.h"

namespace onnx_resume::keras {
namespace {

// From this version on, a merge leaves out what is masked, and a position is kept if any input keeps it.
bool SkipsMasked(LayerCall& c) { return c.dialect().AtLeast(3, 4); }

Flows Operands(LayerCall& c) {
  Flows flows = c.inputs();
  if (flows.empty()) Refuse(Invalid("it has no inputs"));
  // Keras 3.0 to 3.3 does not see the masks of a list of inputs.
  if (c.dialect().keras3() && !SkipsMasked(c)) {
    for (Flow& flow : flows) flow.mask = {};
  }
  int64_t rank = 0;
  for (const Flow& flow : flows) rank = std::max(rank, flow.value.rank());
  for (Flow& flow : flows) flow.value = Unsqueeze(ToFloat(flow.value), AxisRange(1, 1 + rank - flow.value.rank()));
  return flows;
}

Value JointMask(LayerCall& c, const Flows& flows) {
  Value joint;
  for (const Flow& flow : flows) {
    if (!flow.mask && SkipsMasked(c)) return {};
    if (flow.mask) joint = !joint ? flow.mask : SkipsMasked(c) ? Or(joint, flow.mask) : And(joint, flow.mask);
  }
  return joint;
}

template <Value (*kCombine)(Operand, Operand)>
Flows Elementwise(LayerCall& c) {
  const Flows flows = Operands(c);
  Value result = flows[0].value;
  for (size_t i = 1; i < flows.size(); ++i) result = kCombine(result, flows[i].value);
  return {{c.class_name() == "Average" ? result / static_cast<double>(flows.size()) : result, JointMask(c, flows)}};
}

// A masked element is replaced by the other operand's.
template <Value (*kCombine)(Operand, Operand)>
Flows Extremum(LayerCall& c) {
  if (!SkipsMasked(c)) return Elementwise<kCombine>(c);
  const Flows flows = Operands(c);
  Flow result = flows[0];
  for (size_t i = 1; i < flows.size(); ++i) {
    const Value next =
        flows[i].mask ? Where(Unsqueeze(flows[i].mask, {-1}), flows[i].value, result.value) : flows[i].value;
    const Value so_far = result.mask ? Where(Unsqueeze(result.mask, {-1}), result.value, next) : result.value;
    result = {kCombine(so_far, next), JointMask(c, {result, flows[i]})};
  }
  return {result};
}

Flows Multiply(LayerCall& c) {
  if (!SkipsMasked(c)) return Elementwise<operator*>(c);
  const Flows flows = Operands(c);
  Value product;
  for (const Flow& flow : flows) {
    const Value factor = flow.mask ? Where(Unsqueeze(flow.mask, {-1}), flow.value, 1) : flow.value;
    product = product ? product * factor : factor;
  }
  const Value mask = JointMask(c, flows);
  return {{mask ? Where(Unsqueeze(mask, {-1}), product, 0) : product, mask}};
}

Flows Concatenate(LayerCall& c) {
  const Flows flows = Operands(c);
  const int64_t axis = c.config.Int("axis", -1);
  Values values;
  Values kept;
  for (const Flow& flow : flows) {
    values.push_back(flow.value);
    kept.push_back(flow.mask ? ExpandTo(Unsqueeze(ToFloat(flow.mask), {-1}), DimsOf(flow.value))
                             : FullLike(flow.value, 1));
  }
  const bool masked = std::ranges::any_of(flows, [](const Flow& flow) { return static_cast<bool>(flow.mask); });
  return {
      {Concat(values, axis),
       masked ? Greater(Reduce(SkipsMasked(c) ? "ReduceMax" : "ReduceMin", Concat(kept, axis), {-1}), 0) : Value()}};
}

Flows Dot(LayerCall& c) {
  const Flows flows = c.inputs();
  const Ints axes = c.config.IntList("axes", {}, 2);
  if (flows.size() != 2 || axes.size() != 2) Refuse(Invalid("it takes two tensors and two axes"));
  Values operands;
  Strings terms;
  std::string result = "a";
  for (size_t i = 0; i < 2; ++i) {
    const Value x = ToFloat(flows[i].value);
    const int64_t axis = Axis(axes[i], x.rank());
    operands.push_back(c.config.Flag("normalize") ? UnitNormalize(x, {axis}) : x);
    std::string free = std::string(i == 0 ? "cdefgh" : "mnopqr").substr(0, x.rank() - 2);
    result += free;
    terms.push_back("a" + free.insert(axis - 1, "z"));
  }
  const Value product = Einsum(absl::StrCat(terms[0], ",", terms[1], "->", result), operands);
  return {{product.rank() == 1 ? Unsqueeze(product, {1}) : product}};
}

}  // namespace

std::vector<LayerEntry> MergingLayers() {
  return {
      {"Add", Elementwise<operator+ >}, {"Average", Elementwise<operator+ >},
      {"Concatenate", Concatenate},     {"Dot", Dot},
      {"Maximum", Extremum<Max>},       {"Minimum", Extremum<Min>},
      {"Multiply", Multiply},           {"Subtract", Elementwise<(operator-)>},
  };
}

}  // namespace onnx_resume::keras
