// An optimizer and a gradient rule that onnx-resume does not have.
#include <onnx_resume.h>

namespace {

// Quasi-hyperbolic momentum (Ma and Yarats, 2019). `beta` and `nu` are hyperparameters.
constexpr const char* kRule = R"(
  <domain: "sample", opset_import: ["": 17]>
  Qhm(weight, gradient, learning_rate, average, beta, nu) => (next_weight, next_average) {
    lag = Sub(average, gradient)
    kept = Mul(beta, lag)
    next_average = Add(gradient, kept)
    weighted = Mul(nu, kept)
    direction = Add(gradient, weighted)
    change = Mul(learning_rate, direction)
    next_weight = Sub(weight, change)
  })";

// The straight-through estimator, which quantized training uses for rounding.
constexpr const char* kRoundGradient = R"(
  <domain: "sample", opset_import: ["": 17]>
  RoundGradient(x, y, dy) => (dx) { dx = Identity(dy) })";

}  // namespace

OnnxResumeStatus onnx_resume_plugin_init() {
  const char* const slot = "average";
  const OnnxResumeStatus status = onnx_resume_register_rule("qhm", &slot, 1, kRule);
  return status != ONNX_RESUME_OK ? status : onnx_resume_register_gradient("", "Round", kRoundGradient);
}
