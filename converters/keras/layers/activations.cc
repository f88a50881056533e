#include <numbers>

#include "converters/keras/layers/layer_call.h"

namespace onnx_resume::keras {
namespace {

using D = const Dialect&;

Value LeakyRelu(Value x, double slope) { return Emit("LeakyRelu", {x}, {{"alpha", static_cast<float>(slope)}}); }
Value Elu(Value x, double alpha) { return Emit("Elu", {x}, {{"alpha", static_cast<float>(alpha)}}); }
Value Relu6(Value x) { return Min(6, Relu(x)); }

Value HardSigmoid(Value x, D dialect) { return dialect.keras3() ? Relu6(x + 3) / 6 : Clamp(x * 0.2 + 0.5, 0, 1); }
Value Silu(Value x, D /*dialect*/) { return x * Sigmoid(x); }
Value HardSilu(Value x, D /*dialect*/) { return x * Relu6(x + 3) / 6; }

Value Glu(Value x, D /*dialect*/) {
  const int64_t half = LayerCall::Extent(x, -1) / 2;
  return Slice(x, -1, 0, half) * Sigmoid(Slice(x, -1, half, 2 * half));
}

// The threshold adds up the top elements; before Keras 3.16, their running sums.
Value Sparsemax(Value x, D dialect) {
  const Value at_least = ToFloat(LessOrEqual(Unsqueeze(x, {-1}), Unsqueeze(x, {-2})));
  const Value running_sums = Sum(at_least * Unsqueeze(x, {-2}), {-1});
  const Value kept = ToFloat(Greater(x, (running_sums - 1) / Sum(at_least, {-1})));
  return Relu(x - (Sum(kept * (dialect.AtLeast(3, 16) ? x : running_sums), {-1}, /*keep_axes=*/true) - 1) /
                      Sum(kept, {-1}, /*keep_axes=*/true));
}

Flows ReluLayer(LayerCall& c) {
  const Value x = c.x();
  const double slope = c.config.Number("negative_slope", 0);
  const double threshold = c.config.Number("threshold", 0);
  if (slope != 0 && threshold == 0 && !c.config.Has("max_value")) return {{LeakyRelu(x, slope)}};
  Value y = threshold == 0 ? Relu(x) : Where(Greater(x, threshold), x, 0);
  if (c.config.Has("max_value")) y = Min(c.config.Number("max_value"), y);
  return {{slope == 0 ? y : y - Relu(threshold - x) * slope}};
}

Flows LeakyReluLayer(LayerCall& c) {
  c.config.Rename("alpha", "negative_slope");
  return {{LeakyRelu(c.x(), c.config.Number("negative_slope", 0.3))}};
}

Flows PRelu(LayerCall& c) {
  const Value x = c.x();
  const Shape input = x.shape();
  Shape shape(input.begin() + 1, input.end());
  for (const int64_t axis : c.config.IntList("shared_axes", {})) shape.at(axis - 1) = 1;
  return {{Relu(x) - c.Weight("alpha", shape) * Relu(-x)}};
}

Flows SoftmaxLayer(LayerCall& c) {
  Value x = c.x();
  if (c.mask())
    Refuse(Unsupported("it gets a mask, which versions of Keras apply differently. Use Activation('softmax')."));
  c.config.Ignore({"robust_masking"});
  const Ints axes = c.dialect().keras3() ? c.config.Axes(x.rank()) : c.config.IntList("axis", {-1});
  // Keras 3 keeps the logits for a loss whatever the axis is.
  const bool keeps_logits = c.dialect().keras3() ? axes.size() == 1 || !c.config.Has("axis")
                                                 : axes.size() == 1 && Axis(axes[0], x.rank()) == x.rank() - 1;
  const Value logits = keeps_logits ? x : Value();
  if (axes.size() == 1) return {{Softmax(x, axes[0]), {}, logits}};
  return {{Exp(x - Reduce("ReduceLogSumExp", x, axes, /*keep_axes=*/true)), {}, logits}};
}

}  // namespace

const std::vector<ActivationEntry>& Activations() {
  static const std::vector<ActivationEntry> activations = {
      {"celu", [](Value x, D) { return Elu(x, 1); }},
      {"elu", [](Value x, D) { return Elu(x, 1); }},
      {"exponential", [](Value x, D) { return Exp(x); }},
      {"gelu", [](Value x, D) { return x * 0.5 * (1 + Emit("Erf", {x / std::numbers::sqrt2})); }},
      {"glu", Glu},
      {"hard_shrink", [](Value x, D) { return Where(Greater(Abs(x), 0.5), x, 0); }},
      {"hard_sigmoid", HardSigmoid},
      {"hard_silu", HardSilu},
      {"hard_swish", HardSilu},
      {"hard_tanh", [](Value x, D) { return Clamp(x, -1, 1); }},
      {"leaky_relu", [](Value x, D) { return LeakyRelu(x, 0.2); }},
      {"linear", [](Value x, D) { return x; }},
      {"log_sigmoid", [](Value x, D) { return -Softplus(-x); }},
      {"log_softmax", [](Value x, D) { return LogSoftmax(x); }},
      {"mish", [](Value x, D) { return x * Tanh(Softplus(x)); }},
      {"relu", [](Value x, D) { return Relu(x); }},
      {"relu6", [](Value x, D) { return Relu6(x); }},
      {"selu", [](Value x, D) { return Emit("Selu", {x}); }},
      {"sigmoid", [](Value x, D) { return Sigmoid(x); }},
      {"silu", Silu},
      {"soft_shrink", [](Value x, D) { return Relu(x - 0.5) - Relu(-0.5 - x); }},
      {"softmax", [](Value x, D) { return Softmax(x); }},
      {"softplus", [](Value x, D) { return Softplus(x); }},
      {"softsign", [](Value x, D) { return Emit("Softsign", {x}); }},
      {"sparse_plus", [](Value x, D) { return Where(Less(x, 1), Square(Relu(x + 1)) / 4, x); }},
      {"sparse_sigmoid", [](Value x, D) { return Min(1, Relu((x + 1) / 2)); }},
      {"sparsemax", Sparsemax},
      {"squareplus", [](Value x, D) { return (x + Sqrt(Square(x) + 4)) / 2; }},
      {"swish", Silu},
      {"tanh", [](Value x, D) { return Tanh(x); }},
      {"tanh_shrink", [](Value x, D) { return x - Tanh(x); }},
  };
  return activations;
}

Flow Activate(LayerCall& call, Value x, std::string_view key, const std::string& fallback) {
  const Json& given = call.config.Get(key);
  // A layer may stand in for the function.
  if (given.is_object() && Member(given, "config").is_object() && TextMember(given, "class_name") != "function") {
    Arguments arguments;
    arguments.args.push_back(arguments.Refer({x}));
    return call.CallInner(given, 100, std::string(key), arguments).at(0);
  }
  std::string name = given.is_string() ? given.get<std::string>() : call.config.Mentions(key) ? "linear" : fallback;
  if (given.is_object()) name = IsBuiltIn(given) ? TextMember(given, "config") : DumpJson(Member(given, "config"));
  if (given == kOldHardSigmoid || TextMember(given, "config") == kOldHardSigmoid) return {HardSigmoid(x, {.major = 2})};
  if (name.ends_with("_v2")) name.resize(name.size() - 3);  // tf.nn.softmax is saved as softmax_v2.
  const ActivationEntry* entry = FindEntry(Activations(), name);
  if (!entry) Refuse(Unsupported("its activation ", name, " is custom code, or is not supported."));
  if (name == "linear" && call.class_name() == "Activation") return call.input();
  return {entry->apply(x, call.dialect()), {}, name == "softmax" || name == "sigmoid" ? x : Value()};
}

std::vector<LayerEntry> ActivationLayers() {
  return {
      {"Activation", [](LayerCall& c) { return Flows{Activate(c, c.x())}; }, true},
      {"ELU", [](LayerCall& c) { return Flows{{Elu(c.x(), c.config.Number("alpha", 1))}}; }, true},
      {"LeakyReLU", LeakyReluLayer, true},
      {"PReLU", PRelu, true},
      {"ReLU", ReluLayer, true},
      {"Softmax", SoftmaxLayer},
      {"ThresholdedReLU",
       [](LayerCall& c) { return Flows{{Where(Greater(c.x(), c.config.Number("theta", 1)), c.x(), 0)}}; }, true},
  };
}

}  // namespace onnx_resume::keras
