#include <numbers>

#include "converters/torch/aten/call.h"

namespace onnx_resume::torch::aten {
namespace {

// At a bound the gradient is 0.
Value Bounded(Value x, double low, double high) { return Min(high, Max(low, x)); }

Value HardSigmoid(Value x) { return Bounded(x + 3, 0, 6) / 6; }

Value Elu(Value x, double alpha) { return Emit("Elu", {x}, {{"alpha", static_cast<float>(alpha)}}); }

Value GeneralElu(C c) {
  const double inner = c.Number("input_scale", 1);
  const Value x = c.x();
  return Elu(inner == 1 ? x : Where(Greater(x, 0), x, x * inner), c.Number("alpha", 1)) * c.Number("scale", 1);
}

Value Gelu(C c) {
  const Value x = c.x();
  const Value curve = c.Text("approximate") == "tanh"
                          ? Tanh((x + Square(x) * x * 0.044715) * (std::numbers::sqrt2 * std::numbers::inv_sqrtpi))
                          : Emit("Erf", {x / std::numbers::sqrt2});
  return x * (curve + 1) * 0.5;
}

Value LimitedSoftplus(C c) {
  const double beta = c.Number("beta", 1);
  return Where(Greater(c.x() * beta, c.Number("threshold", 20)), c.x(), Softplus(c.x() * beta) / beta);
}

Value Glu(C c) {
  const int64_t axis = c.Axis("dim", -1);
  const Values halves = SplitInto(c.x(), axis, Dims(2, DimOf(c.x(), axis) / 2));
  return halves[0] * Sigmoid(halves[1]);
}

Value Prelu(C c) {
  const Value slope = c.Tensor("weight");
  const int64_t rank = c.x().rank();
  return Emit("PRelu", {c.x(), rank > 1 ? PerChannel(Flat(slope), rank) : ReshapeTo(slope, Dims(rank, 1))});
}

Value AnySoftmax(C c) {
  c.Ignore({"half_to_float"});
  const Value x = c.x().rank() == 0 ? Flat(c.PromotedX()) : c.PromotedX();
  const Value y = c.op().find("log") == std::string::npos ? Softmax(x, c.Axis()) : LogSoftmax(x, c.Axis());
  return c.x().rank() == 0 ? Squeeze(y, {0}) : y;
}

}  // namespace

Operators ActivationOperators() {
  return {
      {"relu", [](C c) { return IsFloat(c.dtype()) ? Relu(c.x()) : Max(c.x(), 0); }},
      {"relu6", [](C c) { return Bounded(c.x(), 0, 6); }},
      {"hardtanh", [](C c) { return Bounded(c.x(), c.Number("min_val", -1), c.Number("max_val", 1)); }},
      {"hardsigmoid", [](C c) { return HardSigmoid(c.x()); }},
      {"hardswish", [](C c) { return c.x() * HardSigmoid(c.x()); }},
      {"threshold", [](C c) { return Where(LessOrEqual(c.x(), c.Promoted("threshold")), c.Promoted("value"), c.x()); }},
      {"leaky_relu",
       [](C c) {
         return Emit("LeakyRelu", {c.x()}, {{"alpha", static_cast<float>(c.Number("negative_slope", 0.01))}});
       }},
      {"prelu", Prelu},
      {"elu", GeneralElu},
      {"selu", [](C c) { return Emit("Selu", {c.x()}); }},
      {"celu", [](C c) { return Elu(c.x() / c.Number("alpha", 1), 1) * c.Number("alpha", 1); }},
      {"gelu", Gelu},
      {"sigmoid", [](C c) { return Sigmoid(c.PromotedX()); }},
      {"silu", [](C c) { return c.x() * Sigmoid(c.x()); }},
      {"mish", [](C c) { return c.x() * Tanh(Softplus(c.x())); }},
      {"softplus", LimitedSoftplus},
      {"log_sigmoid", [](C c) { return -Softplus(-c.x()); }},
      {"glu", Glu},
      {"softmax _softmax log_softmax _log_softmax", AnySoftmax},
  };
}

}  // namespace onnx_resume::torch::aten
