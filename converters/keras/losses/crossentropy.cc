#include "converters/graph/batch_checks.h"
#include "converters/graph/tensorflow_kernels.h"
#include "converters/keras/losses/losses.h"

namespace onnx_resume::keras {
namespace {

using C = LossCall&;

int64_t ClassAxis(C c) { return Axis(c.config.Int("axis", -1), c.p().rank()); }
Value Clipped(Value probabilities) { return Clamp(probabilities, kEpsilon, 1 - kEpsilon); }

// On TensorFlow, Keras goes back to the logits of an output that a softmax or a sigmoid made.
// The other backends, and standalone Keras before 2.3, clip the probabilities.
Value Logits(C c, std::string_view expected_activation = "Softmax") {
  const bool given = c.config.Flag("from_logits");
  const bool goes_back = c.dialect.on_tensorflow() && (!c.dialect.standalone() || c.dialect.AtLeast(2, 3));
  if (c.prediction.logits && goes_back) {
    // From 2.4 on it does so for either activation, and even when told that the output is logits.
    const GraphBuilder& builder = BuilderOf(c.p());
    const bool expected = !given && builder.node(builder.ProducerOf(c.p())).op == expected_activation;
    if (expected || c.dialect.AtLeast(2, 4)) return c.prediction.logits;
  }
  return given ? c.p() : Value();
}

Value Smoothed(C c, double classes) {
  const double smoothing = c.config.Number("label_smoothing", 0);
  return smoothing == 0 ? c.y : c.y * (1 - smoothing) + smoothing / classes;
}

// Older versions count the classes on the last axis, wherever they are.
Value SmoothedOverClasses(C c, bool counts_on_axis) {
  const int64_t classes = c.p().shape().at(counts_on_axis ? ClassAxis(c) : c.p().rank() - 1);
  if (classes < 0 && c.config.Number("label_smoothing", 0) != 0)
    Refuse(Unsupported("label smoothing needs the number of classes, and that axis has no fixed length."));
  return Smoothed(c, static_cast<double>(classes));
}

Value Normalized(C c, Value probabilities) {
  return Clipped(probabilities / Sum(probabilities, {ClassAxis(c)}, /*keep_axes=*/true));
}

Value AtClass(C c, Value x, Value classes, int64_t axis) {
  RequireInRange(classes, {"a class", DimOf(x, axis)}, c.network, c.run);
  return Squeeze(Emit("GatherElements", {x, Unsqueeze(classes, {axis})}, {{"axis", axis}}), {axis});
}

// The classes that the backend gives a loss of 0, where TensorFlow fails. They still count in the mean.
Value IsPassedOver(C c, Value classes, int64_t axis) {
  if (c.dialect.backend == "torch") return Equal(classes, -100);
  if (c.dialect.backend != "jax") return {};
  return Or(Less(classes, 0), Not(Less(classes, ScalarOf(BuilderOf(classes), DimOf(c.p(), axis), DType::kInt64))));
}

Value BinaryEntropy(C c, Value y, Value logits, Value probabilities) {
  if (logits) return y * Softplus(-logits) + (1 - y) * Softplus(logits);
  const double guard = c.dialect.keras3() || (c.dialect.standalone() && !c.dialect.AtLeast(2, 3)) ? 0 : kEpsilon;
  const Value p = Clipped(probabilities);
  return -(y * Log(p + guard) + (1 - y) * Log(1 - p + guard));
}

}  // namespace

Value CategoricalCrossentropy(C c) {
  const Value y = SmoothedOverClasses(c, c.dialect.keras3() ? c.dialect.AtLeast(3, 16) : c.dialect.AtLeast(2, 14));
  const int64_t axis = ClassAxis(c);
  const Value logits = Logits(c);
  if (!logits) return -Sum(y * Log(Normalized(c, c.p())), {axis});
  return c.dialect.on_tensorflow() ? FusedCrossEntropy(logits, y, axis) : -Sum(y * LogSoftmax(logits, axis), {axis});
}

Value SparseCategoricalCrossentropy(C c) {
  const int64_t axis = ClassAxis(c);
  Value classes = c.y;
  if (c.config.Has("ignore_class")) {
    c.kept = Not(Equal(c.y, static_cast<double>(c.config.Int("ignore_class"))));
    classes = Where(c.kept, c.y, 0);
  }
  Value logits = Logits(c);
  if (!logits && c.dialect.on_tensorflow()) logits = Log(Clipped(c.p()));
  const double smoothing = c.config.Number("label_smoothing", 0);
  const Value passed_over = smoothing == 0 ? IsPassedOver(c, classes, axis) : Value();
  const Value logs = logits ? LogSoftmax(logits, axis) : Log(Normalized(c, c.p()));
  const Value entropy = -AtClass(c, logs, passed_over ? Where(passed_over, 0, classes) : classes, axis);
  if (smoothing == 0) return passed_over ? Where(passed_over, 0, entropy) : entropy;
  const Value each_class = c.config.Flag("from_logits") ? LogSoftmax(c.p(), axis) : Log(Normalized(c, c.p()));
  return entropy * (1 - smoothing) - Mean(each_class, {axis}) * smoothing;
}

Value BinaryCrossentropy(C c) {
  return Mean(BinaryEntropy(c, Smoothed(c, 2), Logits(c, "Sigmoid"), c.p()), {ClassAxis(c)});
}

Value BinaryFocalCrossentropy(C c) {
  const Value y = Smoothed(c, 2);
  const Value p = c.config.Flag("from_logits") ? Sigmoid(c.p()) : c.p();
  const Value logits = c.dialect.on_tensorflow() ? Logits(c, "Sigmoid") : Value();
  Value loss = Pow(1 - (y * p + (1 - y) * (1 - p)), c.config.Number("gamma", 2)) * BinaryEntropy(c, y, logits, p);
  const double alpha = c.config.Number("alpha", 0.25);
  if (c.config.Flag("apply_class_balancing")) loss = loss * (y * alpha + (1 - y) * (1 - alpha));
  return Mean(loss, {ClassAxis(c)});
}

Value CategoricalFocalCrossentropy(C c) {
  const Value logits = c.dialect.keras3() ? (c.config.Flag("from_logits") ? c.p() : Value()) : Logits(c);
  const Value p = Normalized(c, logits ? Softmax(logits, ClassAxis(c)) : c.p());
  const Value alpha = BuilderOf(p).Constant(
      TensorFromJson(c.config.Has("alpha") ? c.config.Get("alpha") : Json(0.25), DType::kFloat32));
  return -Sum(
      Pow(1 - p, c.config.Number("gamma", 2)) * alpha * SmoothedOverClasses(c, c.dialect.AtLeast(3, 16)) * Log(p),
      {ClassAxis(c)});
}

Value GeneralizedCrossentropy(C c) {
  const double q = c.config.Number("q", 0.5);
  return (1 - Pow(AtClass(c, c.p(), c.y, c.p().rank() - 1), q)) / q;
}

// The forward algorithm over the labels with a blank, class 0, around each. Zeros also pad the labels.
Value Ctc(C c) {
  constexpr double kImpossible = -1e30;
  GraphBuilder& builder = BuilderOf(c.y);
  if (c.p().rank() != 3) Refuse(Invalid("it needs logits of the shape [batch, time, classes]"));
  RequireInRange(c.y, {"a class", DimOf(c.p(), 2)}, c.network, c.run);
  const Dim batch = DimOf(c.y, 0);
  const Dim length = DimOf(c.y, 1) * 2 + 1;
  const Value pairs = Concat({Unsqueeze(c.y * 0, {2}), Unsqueeze(c.y, {2})}, 2);
  const Value path = Pad(ReshapeTo(pairs, {batch, length - 1}), 1, {0}, {1});
  const Value places = Iota(builder, length);
  const auto earlier = [&](Value x, int64_t by, double fill) {
    return ReshapeTo(Slice(Pad(x, 1, {by}, {0}, fill), 1, 0, -by), DimsOf(x));
  };
  const Value may_skip = And(Not(Equal(path, 0)), Not(Equal(path, earlier(path, 2, 0))));

  const Value each_step = ExpandTo(Unsqueeze(path, {1}), {batch, DimOf(c.p(), 1), length});
  const Value emissions = MoveAxis(Emit("GatherElements", {LogSoftmax(c.p()), each_step}, {{"axis", 2}}), 1, 0);
  const Value start = ExpandTo(Where(Equal(places, 0), 0, kImpossible), {batch, length});
  const Value last = builder.Scan({start}, {emissions}, [&](const Values& items) {
    const Value alpha = items[0];
    const Value skip = Where(may_skip, earlier(alpha, 2, kImpossible), kImpossible);
    const Value ways =
        Concat({Unsqueeze(alpha, {0}), Unsqueeze(earlier(alpha, 1, kImpossible), {0}), Unsqueeze(skip, {0})}, 0);
    return Values{ReshapeTo(Reduce("ReduceLogSumExp", ways, {0}) + items[1], DimsOf(alpha))};
  })[0];
  const Value end = Cast(Sum(ToFloat(Not(Equal(c.y, 0))), {1}, /*keep_axes=*/true), DType::kInt64) * 2;
  return -Reduce("ReduceLogSumExp", Where(Or(Equal(places, end), Equal(places, end - 1)), last, kImpossible), {1});
}

}  // namespace onnx_resume::keras
