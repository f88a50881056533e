#include "converters/graph/tensorflow_kernels.h"

#include <limits>

namespace onnx_resume {

Value KernelOutputsFirst(Value kernel) { return MoveAxis(MoveAxis(kernel, -2, 0), -1, 0); }

Value ConvolveDepthwise(Value x, Value kernel, Window window) {
  Shape grouped = kernel.shape();
  window.groups = std::exchange(grouped.end()[-2], 1);
  grouped.back() *= window.groups;
  return Convolve(x, KernelOutputsFirst(Reshape(kernel, grouped)), window);
}

Value PoolWithoutPadding(Value x, const Window& window, bool average) {
  Attributes attributes = {{"kernel_shape", window.size}, {"strides", window.strides}};
  const std::string op = average ? "AveragePool" : "MaxPool";
  if (AllKnown(window.Pads())) {
    attributes["pads"] = Numbers(window.Pads());
    return Emit(op, {x}, attributes);
  }
  const auto pool = [&](Value images, double fill) {
    return Emit(op, {Pad(images, 2, window.before, window.after, fill)}, attributes);
  };
  if (!average) return pool(x, std::numeric_limits<float>::lowest());
  const Value sums = pool(x, 0);
  return ReshapeTo(sums / pool(Full(BuilderOf(x), Join({1, 1}, DimsOf(x, 2, x.rank())), 1), 0), DimsOf(sums));
}

Value FusedCrossEntropy(Value logits, Value labels, int64_t axis) {
  const Value log_probabilities = LogSoftmax(logits, axis);
  const Value entropy = -Sum(labels * log_probabilities, {axis});
  // This term is 0, and adds the difference from the true gradient.
  const Value normalizer = Take(logits - log_probabilities, axis, 0);
  return entropy + (1 - Sum(labels, {axis})) * (normalizer - StopGradient(normalizer));
}

}  // namespace onnx_resume
