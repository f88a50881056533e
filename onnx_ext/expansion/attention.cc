// ONNX's Attention. Its function and ONNX Runtime's kernel each depart from the specification in some cases.
#include <cmath>

#include "onnx_ext/expansion/expansions.h"

namespace onnx_resume {
namespace {

// From [batch, length, heads * width] to [batch, heads, length, width].
Value SplitHeads(Value x, int64_t heads) {
  if (x.rank() == 4) return x;
  if (heads < 1) Refuse(Invalid("inputs of three axes need q_num_heads and kv_num_heads."));
  return MoveAxis(ReshapeTo(x, {DimOf(x, 0), DimOf(x, 1), heads, DimOf(x, 2) / heads}), 2, 1);
}

// Neighboring heads of the query share one of the key or the value.
Value RepeatHeads(Value x, Dim heads) {
  const Dim copies = heads / DimOf(x, 1);
  if (copies.known() && copies.number() == 1) return x;
  const Dims rest = DimsOf(x, 2, 4);
  return ReshapeTo(ExpandTo(Unsqueeze(x, {2}), Join({DimOf(x, 0), DimOf(x, 1), copies}, rest)),
                   Join({DimOf(x, 0), heads}, rest));
}

// What is added to the scores: minus infinity for a key that is hidden. Absent if there is nothing to add.
Value BiasOfScores(const Node& node, const Values& inputs, Value query, Value key) {
  GraphBuilder& builder = BuilderOf(query);
  const auto hiding = [&](Value allowed) {
    return Where(allowed, builder.Constant(0, query.dtype()), builder.Constant(-INFINITY, query.dtype()));
  };
  Value bias;
  const auto add = [&](Value more) { bias = bias ? bias + more : more; };
  if (const Value mask = inputs[3]) {
    const Value given = mask.dtype() == DType::kBool ? hiding(mask) : Cast(mask, query.dtype());
    // A mask of one column broadcasts, and any other that is too short hides the rest.
    const bool fits = given.shape().back() == key.shape()[2] || (given.shape().back() == 1 && builder.opset() < 24);
    add(fits ? given : Pad(given, given.rank() - 1, {0}, {DimOf(key, 2) - DimOf(given, -1)}, -INFINITY));
  }
  const Value keys = Iota(builder, DimOf(key, 2));
  const Value lengths = inputs[6] ? Unsqueeze(inputs[6], {1, 2, 3}) : Value();
  if (lengths) add(hiding(Less(keys, lengths)));
  if (node.Int("is_causal") != 0) {
    // The queries are the last of the sequence, if a cache shows where that ends.
    Value places = Unsqueeze(Iota(builder, DimOf(query, 2)), {1});
    if (inputs[4]) places = places + ScalarOf(builder, DimOf(inputs[4], 2), DType::kInt64);
    if (lengths && !inputs[4]) places = places + (lengths - ScalarOf(builder, DimOf(query, 2), DType::kInt64));
    add(hiding(LessOrEqual(keys, places)));
  }
  return bias;
}

}  // namespace

Values ExpandAttention(const Node& node, const Values& given) {
  for (const auto& [name, value] : node.attributes) {
    if (name.ends_with("window_size")) Refuse(Unsupported("it has a sliding window. Export that as a mask."));
  }
  Values inputs = given;
  inputs.resize(7);
  const Value query = SplitHeads(inputs[0], node.Int("q_num_heads"));
  Value key = SplitHeads(inputs[1], node.Int("kv_num_heads"));
  Value value = SplitHeads(inputs[2], node.Int("kv_num_heads"));
  if (inputs[4]) key = Concat({inputs[4], key}, 2);
  if (inputs[5]) value = Concat({inputs[5], value}, 2);

  GraphBuilder& builder = BuilderOf(query);
  const Value scale = node.attributes.contains("scale") ? builder.Constant(node.Get("scale", 1.0F), query.dtype())
                                                        : 1 / Sqrt(ScalarOf(builder, DimOf(query, 3), query.dtype()));
  const Value products = MatMul(query * scale, Transpose(RepeatHeads(key, DimOf(query, 1)), {0, 1, 3, 2}));
  const double cap = node.Get("softcap", 0.0F);
  const Value capped = cap > 0 ? Tanh(products / cap) * cap : products;
  const Value bias = BiasOfScores(node, inputs, query, key);
  const Value scores = bias ? capped + bias : capped;
  Value weights = Softmax(scores);
  if (inputs[3] || inputs[6]) {
    // A query that may see no key gives zeros.
    const Value sees_nothing = Equal(Reduce("ReduceMax", bias, {-1}, /*keep_axes=*/true), -INFINITY);
    weights = Where(sees_nothing, 0, Softmax(Where(sees_nothing, 0, scores)));
  }
  Value result = MatMul(weights, RepeatHeads(value, DimOf(query, 1)));
  if (inputs[0].rank() == 3)
    result = ReshapeTo(MoveAxis(result, 1, 2), {DimOf(query, 0), DimOf(query, 2), DimOf(query, 1) * DimOf(value, 3)});
  const Values stages = {products, capped, scores, weights};
  return {result, key, value, stages[Axis(node.Int("qk_matmul_output_mode"), 4)]};
}

}  // namespace onnx_resume
