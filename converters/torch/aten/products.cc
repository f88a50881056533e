// Matrix products and attention.
#include "converters/torch/aten/call.h"

namespace onnx_resume::torch::aten {
namespace {

Value Linear(C c) {
  const Value x = c.x();
  const Value weight = c.Tensor("weight");
  const Value bias = c.Tensor("bias");
  if (x.rank() == 2 && weight.rank() == 2 && IsFloat(x.dtype()))
    return Emit("Gemm", bias ? Values{x, weight, bias} : Values{x, weight}, {{"transB", 1}});
  const Value product = MatMul(x, MoveAxis(weight, 0, -1));
  return bias ? product + bias : product;
}

// Each operator has its own names for the two factors.
Value Factor(C c, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (c.Has(name)) return c.Promoted(name);
  }
  Refuse(Invalid("it lacks a factor."));
}

Value AddedProduct(C c) {
  const Value product =
      MatMul(Factor(c, {"mat1", "batch1", "mat"}), Factor(c, {"mat2", "batch2", "vec"})) * c.Promoted("alpha", 1);
  const Value added = c.x();
  // Then it is not read, and may hold NaN.
  return c.Number("beta", 1) == 0 ? product : product + added * c.Promoted("beta", 1);
}

Value Einstein(C c) {
  c.Ignore({"path"});
  return Einsum(c.Text("equation"), c.Tensors("tensors"));
}

Value Bilinear(C c) {
  const Value product = Einsum("...i,oij,...j->...o", {c.Tensor("input1"), c.Tensor("weight"), c.Tensor("input2")});
  return c.Has("bias") ? product + c.Tensor("bias") : product;
}

// The rows up to each offset have a matrix of their own, as the experts of a mixture do. Any that are left give 0.
Value GroupedProduct(C c) {
  const Value x = c.x();
  const Value matrices = Factor(c, {"mat2", "weight"});
  if (x.rank() == 3 && matrices.rank() == 3) return MatMul(x, matrices);
  if (x.rank() != 2 || matrices.rank() != 3 || matrices.shape()[0] < 0)
    Refuse(Unsupported("it is supported only for rows in groups, with a matrix for each group."));
  const int64_t groups = matrices.shape()[0];
  const Value ends = Concat({c.Tensor("offs"), DimOf(x, 0).In(c.builder)}, 0);
  const Values parts = c.builder.Add({.op = "Split", .outputs = Strings(groups + 1)},
                                     {x, ends - Pad(Slice(ends, 0, 0, groups), 0, {1}, {0})});
  Values products = SplitInto(matrices, 0, Dims(groups, 1));
  for (int64_t i = 0; i < groups; ++i) products[i] = MatMul(parts[i], Squeeze(products[i], {0}));
  products.push_back(Full(c.builder, {DimOf(parts.back(), 0), DimOf(matrices, 2)}, 0));
  return ReshapeTo(Concat(products, 0), {DimOf(x, 0), DimOf(matrices, 2)});
}

Value Attention(C c) {
  const Value query = c.Tensor("query");
  const auto for_each_head = [&](Value x) {
    return c.Flag("enable_gqa") ? RepeatEach(x, x.rank() - 3, DimOf(query, -3) / DimOf(x, -3)) : x;
  };
  const Value key = for_each_head(c.Tensor("key"));
  const Value scale = c.Has("scale") ? c.Promoted("scale") : 1 / Sqrt(ScalarOf(c.builder, DimOf(query, -1), c.dtype()));
  Value scores = MatMul(query * scale, MoveAxis(key, -1, -2));
  if (c.Flag("is_causal")) {
    const Value is_ahead = Less(Unsqueeze(Iota(c.builder, DimOf(query, -2)), {1}), Iota(c.builder, DimOf(key, -2)));
    scores = scores + Where(is_ahead, -INFINITY, 0);
  }
  // A query that may see no key gives zeros.
  Value sees_a_key;
  if (const Value mask = c.Tensor("attn_mask")) {
    const Value bias = mask.dtype() == DType::kBool ? Where(mask, 0, -INFINITY) : mask;
    sees_a_key = Greater(Reduce("ReduceMax", bias, {-1}, /*keep_axes=*/true), -INFINITY);
    scores = scores + Where(sees_a_key, bias, 0);
  }
  const Value result = MatMul(Dropout(Softmax(scores), c.Number("dropout_p", 0)), for_each_head(c.Tensor("value")));
  return sees_a_key ? result * ToFloat(sees_a_key) : result;
}

}  // namespace

Operators ProductOperators() {
  return {
      {"linear", Linear},
      {"matmul mm bmm mv dot",
       [](C c) { return MatMul(c.PromotedX(), Factor(c, {"other", "mat2", "vec", "tensor"})); }},
      {"addmm baddbmm addmv", AddedProduct},
      {"outer", [](C c) { return Unsqueeze(c.PromotedX(), {1}) * c.Promoted("vec2"); }},
      {"einsum", Einstein},
      {"bilinear", Bilinear},
      {"_grouped_mm transformers.grouped_mm_fallback", GroupedProduct},
      {"scaled_dot_product_attention", Attention},
  };
}

}  // namespace onnx_resume::torch::aten
