// Operators that draw random numbers. The run takes those from its own stream.
#include "converters/torch/aten/call.h"

namespace onnx_resume::torch::aten {

Value Dropout(Value x, double rate) {
  if (rate == 0) return x;
  if (rate == 1) return x * 0;
  GraphBuilder& builder = BuilderOf(x);
  return Emit("Dropout", {x, builder.Constant(rate, DType::kFloat32), builder.Constant(1, DType::kBool)});
}

namespace {

double RateOf(C c) {
  const double rate = c.Number("p", 0);
  return c.Flag("train", true) ? rate : 0;
}

// 0 or 1 / (1 - rate), and 1 in inference.
Value MaskOf(C c) {
  Dims dims = DimsOf(c.x());
  if (c.op().starts_with("feature") && dims.size() > 2) std::fill(dims.begin() + 2, dims.end(), Dim(1));
  return Dropout(Full(c.builder, dims, 1), RateOf(c));
}

Value AlphaDropout(C c) {
  constexpr double kSaturated = 1.7580993408473766;
  const double rate = RateOf(c);
  const Value mask = MaskOf(c);
  if (rate == 1) return c.x() * 0;
  const double scale = 1 / std::sqrt((kSaturated * kSaturated * rate + 1) * (1 - rate));
  return Where(Equal(mask, 1), c.x(), (Where(Equal(mask, 0), -kSaturated, c.x()) + kSaturated * rate) * scale);
}

Value Drawn(C c, const std::string& op, const Dims& dims) {
  c.Ignore({"generator"});
  return Emit(op, {Full(c.builder, dims, 0)});
}

Value DrawnLikeResult(C c, const std::string& op) {
  return Drawn(c, op, c.Has("size") ? c.Extents("size") : DimsOf(c.x()));
}

Value Uniform(C c) {
  const bool is_whole = c.op().starts_with("randint");
  const Value low = c.Operand(is_whole ? "low" : "from", DType::kFloat32, 0);
  const Value high = c.Operand(is_whole ? "high" : "to", DType::kFloat32, 1);
  const Value drawn = DrawnLikeResult(c, "RandomUniformLike") * (high - low) + low;
  return is_whole ? Min(Floor(drawn), high - 1) : drawn;
}

Value Normal(C c) {
  const Value mean = Constants(c.Promoted("mean", 0));
  const Value deviation = Constants(c.Promoted("std", 1));
  const bool has_shape = c.Has("size") || c.Has("self");
  const Value drawn =
      has_shape ? DrawnLikeResult(c, "RandomNormalLike") : Drawn(c, "RandomNormalLike", DimsOf(mean + deviation));
  return drawn * deviation + mean;
}

Value Bernoulli(C c) {
  const Value chance = c.Has("p") || c.is_in_place() ? c.Operand("p", DType::kFloat32, 0.5) : c.x();
  return Less(DrawnLikeResult(c, "RandomUniformLike"), chance);
}

}  // namespace

Operators RandomOperators() {
  return {
      {"dropout native_dropout", [](C c) { return Dropout(c.x(), RateOf(c)); }},
      {"feature_dropout", [](C c) { return c.x() * MaskOf(c); }},
      {"alpha_dropout feature_alpha_dropout", AlphaDropout},
      {"rand rand_like uniform randint randint_like", Uniform},
      {"randn randn_like normal", Normal},
      {"bernoulli", Bernoulli},
      {"exponential", [](C c) { return -Log(1 - DrawnLikeResult(c, "RandomUniformLike")) / c.Number("lambd", 1); }},
      {"randperm",
       [](C c) {
         const Node order{.op = "TopK", .outputs = {"", ""}, .attributes = {{"largest", int64_t{0}}}};
         return c.builder.Add(order, {Drawn(c, "RandomUniformLike", {c.Extent("n")}), c.Extent("n").In(c.builder)})[1];
       }},
  };
}

}  // namespace onnx_resume::torch::aten
