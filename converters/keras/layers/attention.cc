#include <algorithm>
#include <cmath>

#include "converters/keras/layers/noise.h"

namespace onnx_resume::keras {
namespace {

// In grouped-query attention, neighbouring heads share their keys and values.
class Attention {
 public:
  Attention(LayerCall& c, bool grouped)
      : c_(c), grouped_(grouped), heads_(c.config.Count(grouped ? "num_query_heads" : "num_heads")) {
    c.config.RequireOff({"use_gate", "sliding_window"});
    c.config.Ignore({"query_shape", "key_shape", "value_shape", "flash_attention"});
    c.keywords.Ignore({"query_mask", "value_mask", "key_mask"});
    if (c.config.Has("activity_regularizer")) Refuse(Unsupported("it has an activity regularizer."));
    query_ = Input(0, "query", {});
    value_ = Input(1, "value", {});
    key_ = Input(2, "key", value_);
    const int64_t rank = query_.value.rank();
    for (const int64_t axis : c.config.IntList("attention_axes", AxisRange(1, rank - 1)))
      attended_.push_back(Axis(axis, rank));
    std::ranges::set_difference(AxisRange(0, rank - 1), attended_, std::back_inserter(batch_axes_));
    if (attended_.empty() || !std::ranges::is_sorted(attended_))
      Refuse(Invalid("its attention_axes must be in ascending order"));
  }

  Flows Build() {
    const int64_t key_dim = c_.config.Count(grouped_ ? "head_dim" : "key_dim");
    const int64_t shared = grouped_ ? c_.config.Count("num_key_value_heads") : heads_;
    const int64_t value_dim = c_.config.Count("value_dim", key_dim);
    const Value query = Heads(query_.value, "query", heads_, key_dim) * (1 / std::sqrt(static_cast<double>(key_dim)));
    const Value key = Heads(key_.value, "key", shared, key_dim);
    const Value value = Heads(value_.value, "value", shared, value_dim);

    const Value weights = Weights(MatMul(query, MoveAxis(key, -1, -2)));
    const Value dropout = DropoutFactor(c_, DimsOf(weights), DropRate(c_, "dropout"));
    const Value context = MoveAxis(MatMul(dropout ? weights * dropout : weights, value), -3, -2);

    const Shape output = c_.config.IntList("output_shape", {c_.Extent(query_.value, -1)});
    Shape kernel = {heads_, value_dim};
    kernel.insert(kernel.end(), output.begin(), output.end());
    const Value merged = ReshapeTo(context, Join(Leading(query_.value), {heads_ * value_dim}));
    const Value result =
        Project(Transpose(merged, InverseOrder()), {"output_dense", "attention_output"}, kernel, output);

    Flows outputs = {{result, query_.mask}};
    if (c_.keywords.Flag("return_attention_scores")) outputs.push_back({ReshapeTo(weights, ScoreDims())});
    return outputs;
  }

 private:
  Flow Input(size_t position, const char* keyword, const Flow& fallback) {
    const Flows given = c_.FlowsIn(c_.Argument(position, keyword));
    if (given.empty() && !fallback.value) Refuse(Invalid("its call has no ", keyword));
    return given.empty() ? fallback : given[0];
  }

  Dims Extents(Value x, const Ints& axes) const {
    Dims dims;
    for (const int64_t axis : axes) dims.push_back(DimOf(x, axis));
    return dims;
  }
  Dims Leading(Value x) const { return Join(Extents(x, batch_axes_), Extents(x, attended_)); }
  Dims ScoreDims() const {
    return Join(Join(Extents(query_.value, batch_axes_), {heads_}),
                Join(Extents(query_.value, attended_), Extents(key_.value, attended_)));
  }

  // The batch axes, the attended axes, the features.
  Ints Order() const {
    Ints order = batch_axes_;
    order.insert(order.end(), attended_.begin(), attended_.end());
    order.push_back(std::ssize(order));
    return order;
  }
  Ints InverseOrder() const {
    const Ints order = Order();
    Ints inverse(order.size());
    for (int64_t i = 0; i < std::ssize(order); ++i) inverse[order[i]] = i;
    return inverse;
  }

  // From the last axis to the axes `output`.
  Value Project(Value x, const WeightOptions& owner, const Shape& kernel, const Shape& output) {
    const Value product =
        MatMul(x, Reshape(c_.Weight("kernel", kernel, owner), {c_.Extent(x, -1), ElementCount(output)}));
    const Value y = ReshapeTo(product, Join(DimsOf(x, 0, x.rank() - 1), Dims(output.begin(), output.end())));
    return c_.config.Flag("use_bias", true) ? y + c_.Weight("bias", output, owner) : y;
  }

  // [batch axes..., heads, all attended positions, width]
  Value Heads(Value x, const std::string& name, int64_t heads, int64_t width) {
    const Value y = Project(Transpose(ToFloat(x), Order()), {name + "_dense", name}, {c_.Extent(x, -1), heads, width},
                            {heads, width});
    const Value own =
        MoveAxis(ReshapeTo(y, Join(Extents(x, batch_axes_), {Product(Extents(x, attended_)), heads, width})), -2, -3);
    return heads == heads_ ? own : RepeatEach(own, own.rank() - 3, heads_ / heads);
  }

  Value Mask() {
    Value mask;
    const auto require = [&](Value condition) { mask = mask ? And(mask, condition) : condition; };
    if (query_.mask) require(Unsqueeze(query_.mask, {-1}));
    if (value_.mask) require(Unsqueeze(value_.mask, {-2}));
    if (key_.mask) require(Unsqueeze(key_.mask, {-2}));
    if (c_.keywords.Flag("use_causal_mask")) {
      const Value queries = Unsqueeze(Iota(c_.builder(), DimOf(query_.value, 1)), {0, 2});
      require(LessOrEqual(Iota(c_.builder(), DimOf(value_.value, 1)), queries));
    }
    if (c_.keywords.Has("attention_mask")) {
      const Json& given = c_.keywords.Get("attention_mask");
      const Flows flows = c_.FlowsIn(given);
      require(flows.empty() ? c_.builder().Constant(TensorFromJson(given, DType::kBool))
                            : Cast(flows[0].value, DType::kBool));
    }
    const int64_t rank = std::ssize(ScoreDims());
    while (mask && mask.rank() < rank) mask = Unsqueeze(mask, {-2 * std::ssize(attended_) - 1});
    return mask;
  }

  // The versions agree except on a row that is masked throughout, as that of a masked query is.
  Value Weights(Value scores) {
    const bool robust = c_.config.Flag("softmax_robust_masking");
    Value mask = Mask();
    if (!mask) return Softmax(scores);
    if (attended_.size() > 1) mask = ReshapeTo(ExpandTo(mask, ScoreDims()), DimsOf(scores));
    if (robust) return Softmax(Where(mask, scores, -1e9));
    const Dialect& dialect = c_.dialect();
    const bool fused = dialect.AtLeast(3, grouped_ ? 8 : 7) && DropRate(c_, "dropout") == 0 &&
                       !c_.keywords.Flag("return_attention_scores") && scores.rank() == 4 && query_.value.rank() == 3;
    // A sum still passes the gradient on.
    if (!fused && !dialect.AtLeast(3, 10)) return Softmax(scores + Where(mask, 0, -1e9));
    const Value weights = Softmax(Where(mask, scores, -1e9));
    return fused ? weights : Where(mask, weights, 0);
  }

  LayerCall& c_;
  bool grouped_;
  int64_t heads_;
  Flow query_;
  Flow value_;
  Flow key_;
  Ints attended_;
  Ints batch_axes_;
};

}  // namespace

std::vector<LayerEntry> AttentionLayers() {
  return {{"GroupedQueryAttention", [](LayerCall& c) { return Attention(c, /*grouped=*/true).Build(); }},
          {"MultiHeadAttention", [](LayerCall& c) { return Attention(c, /*grouped=*/false).Build(); }}};
}

}  // namespace onnx_resume::keras
