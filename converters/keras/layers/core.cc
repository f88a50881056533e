#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "converters/keras/layers/operations.h"
#include "converters/keras/model/regularizers.h"

namespace onnx_resume::keras {
namespace {

Flows Dense(LayerCall& c) {
  c.config.RequireOff({"lora_rank"});
  const int64_t units = c.config.Count("units");
  Value y = MatMul(c.x(), c.Weight("kernel", {c.Extent(c.x(), -1), units}));
  if (c.config.Flag("use_bias", true)) y = y + c.Weight("bias", {units});
  return {Activate(c, y)};
}

Flows EinsumDense(LayerCall& c) {
  c.config.RequireOff({"lora_rank"});
  const Value x = c.x();
  const std::string equation = c.config.Text("equation");
  const Strings terms = absl::StrSplit(absl::StrReplaceAll(equation, {{"->", ","}, {"...", "."}}), ',');
  if (terms.size() != 3) Refuse(Invalid("its equation '", equation, "' is not of the form ab,bc->ac"));
  const std::string& output = terms[2];
  const Json& given = c.config.Get("output_shape");
  const Json extents = given.is_array() ? given : Json::array({given});

  // output_shape leaves out the batch axis, and whatever "..." stands for on the left.
  const auto extent_of = [&](char letter) {
    if (const size_t at = terms[0].find(letter); at != std::string::npos) {
      return c.Extent(
          x, terms[0].starts_with('.') ? static_cast<int64_t>(at) - std::ssize(terms[0]) : static_cast<int64_t>(at));
    }
    const size_t at = output.find(letter);
    return extents.at(output.starts_with('.') ? extents.size() + at - output.size() : at - 1).get<int64_t>();
  };
  Shape kernel;
  for (const char letter : terms[1]) kernel.push_back(extent_of(letter));
  Value y = Einsum(equation, {x, c.Weight("kernel", kernel)});

  if (const std::string bias_axes = c.config.Text("bias_axes"); !bias_axes.empty()) {
    Shape bias;
    for (const char letter : output.substr(output.find_first_of(bias_axes))) {
      if (letter == '.') {
        bias.resize(bias.size() + y.rank() + 1 - output.size(), 1);
      } else {
        bias.push_back(bias_axes.find(letter) == std::string::npos ? 1 : extent_of(letter));
      }
    }
    y = y + c.Weight("bias", bias);
  }
  return {Activate(c, y)};
}

Flows Embedding(LayerCall& c) {
  c.config.RequireOff({"lora_rank", "sparse"});
  c.config.Ignore({"input_length"});
  const Value ids = c.input().value;
  const Value table = c.Weight("embeddings", {c.config.Count("input_dim"), c.config.Count("output_dim")});
  return {{c.Lookup("embeddings", table, Cast(ids, DType::kInt64)),
           c.config.Flag("mask_zero") ? Not(Equal(ToFloat(ids), 0)) : Value()}};
}

Flows Masking(LayerCall& c) {
  const Value differs = ToFloat(Not(Equal(c.x(), c.config.Number("mask_value", 0))));
  const Value mask = Greater(Sum(differs, {-1}), 0);
  return {{c.x() * Unsqueeze(ToFloat(mask), {-1}), mask}};
}

Flows Rescaling(LayerCall& c) {
  const auto constant = [&](const char* key, double fallback) {
    return c.builder().Constant(
        TensorFromJson(c.config.Has(key) ? c.config.Get(key) : Json(fallback), DType::kFloat32));
  };
  return {{c.x() * constant("scale", 1) + constant("offset", 0), c.dialect().keras3() ? c.mask() : Value()}};
}

Flows ActivityRegularization(LayerCall& c) {
  const Json strengths = {{"l1", c.config.Number("l1", 0)}, {"l2", c.config.Number("l2", 0)}};
  if (!c.config.Has("activity_regularizer"))
    c.PenalizeActivity(Penalty({{"class_name", "L1L2"}, {"config", strengths}}, c.x()), c.x());
  return {c.input()};
}

// What model.add_loss leaves in a Keras 2 config.
Flows AddLoss(LayerCall& c) {
  c.config.Ignore({"unconditional"});
  if (c.x().rank() != 0) Refuse(Unsupported("the loss that it adds is not a scalar. Reduce it before add_loss."));
  c.AddLoss(c.x());
  return {c.input()};
}

Flows AddMetric(LayerCall& c) {
  c.config.Ignore({"aggregation", "metric_name"});
  return {c.input()};
}

}  // namespace

std::vector<LayerEntry> CoreLayers() {
  return {
      {"ActivityRegularization", ActivityRegularization, true},
      {"AddLoss", AddLoss},
      {"AddMetric", AddMetric},
      {"Dense", Dense, true},
      {"EinsumDense", EinsumDense},
      {"Embedding", Embedding},
      {"Identity", [](LayerCall& c) { return Flows{{c.input().value, c.dialect().keras3() ? c.mask() : Value()}}; }},
      {"Masking", Masking},
      {"Rescaling", Rescaling},
      {"SlicingOpLambda", TensorFlowOperation},
      {"TFOpLambda", TensorFlowOperation},
  };
}

}  // namespace onnx_resume::keras
