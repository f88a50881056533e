#include "converters/torch/aten/call.h"

namespace onnx_resume::torch::aten {
namespace {

enum Reduction : uint8_t { kEach, kMean, kTotal };

// A mean divides by `total_weight`, if that is present.
Value ReducedLoss(C c, Value losses, Value total_weight = {}) {
  const int64_t reduction = c.Int("reduction", kMean);
  if (reduction != kMean) return reduction == kEach ? losses : Sum(losses);
  return total_weight ? Sum(losses) / total_weight : Mean(losses, AxisRange(0, losses.rank()));
}

Value Weighted(C c, Value losses) { return ReducedLoss(c, c.Has("weight") ? losses * c.Tensor("weight") : losses); }

Value Error(C c) { return c.PromotedX() - c.Promoted("target"); }

Value Huber(Value error, double delta) {
  return Where(Less(Abs(error), delta), Square(error) * 0.5, (Abs(error) - 0.5 * delta) * delta);
}

Value SmoothL1(C c) {
  const double beta = c.Number("beta", 1);
  return ReducedLoss(c, beta == 0 ? Abs(Error(c)) : Huber(Error(c), beta) / beta);
}

Value BinaryCrossEntropy(C c) {
  constexpr double kLeastLog = -100;
  const Value p = c.x();
  const Value y = c.Promoted("target");
  const auto is_outside = [](Value x) { return Not(And(LessOrEqual(0, x), LessOrEqual(x, 1))); };
  const std::string cause = "outside 0 to 1, which binary cross-entropy does not take.";
  c.RejectIf(y, is_outside(y), "holds a target " + cause + " Scale it.");
  c.RejectIf(p, is_outside(p), "leads to a prediction " + cause);
  const auto log = [](Value x) { return Where(Equal(x, 0), kLeastLog, Log(Where(Equal(x, 0), 1, x))); };
  // ONNX Runtime's sigmoid has few digits near 0.
  const int producer = c.builder.ProducerOf(p);
  const bool is_sigmoid = producer >= 0 && c.builder.node(producer).op == "Sigmoid";
  const Value log_p = is_sigmoid ? Max(-Softplus(-c.builder.node(producer).in[0]), kLeastLog) : log(p);
  return Weighted(c, -(y * log_p + (1 - y) * log(1 - p)));
}

Value BinaryCrossEntropyOfLogits(C c) {
  const Value y = c.Promoted("target");
  return Weighted(c, (1 - y) * Softplus(c.x()) + y * c.Promoted("pos_weight", 1) * Softplus(-c.x()));
}

Value Divergence(C c) {
  const Value y = c.Promoted("target");
  if (c.Flag("log_target")) return ReducedLoss(c, Exp(y) * (y - c.x()));
  return ReducedLoss(c, y * Log(Where(Equal(y, 0), 1, y)) - y * c.x());
}

// A softmax over the last axis is several times faster.
Value ClassesLast(Value x) { return x.rank() > 2 ? MoveAxis(x, 1, -1) : x; }

Value Likelihood(C c, Value logs) {
  const Value target = c.Tensor("target");
  const Value weight = c.Tensor("weight");
  const double smoothing = c.Number("label_smoothing", 0);
  const int64_t ignored = c.Int("ignore_index", -100);
  const Value weighted = weight ? logs * weight : logs;
  const auto smoothed = [&](Value own) {
    return smoothing == 0 ? -own : -(own * (1 - smoothing) + Mean(weighted, {-1}) * smoothing);
  };
  if (IsFloat(target.dtype())) return ReducedLoss(c, smoothed(Sum(weighted * ClassesLast(target), {-1})));
  c.RequireInRange(target, {.noun = "a class", .count = DimOf(logs, -1), .ignored = ignored});
  const Value counts = Not(Equal(target, static_cast<double>(ignored)));
  const Value classes = Where(counts, target, 0);
  const Value own = Squeeze(GatherElements(weighted, -1, Unsqueeze(classes, {-1})), {-1});
  return ReducedLoss(c, Where(counts, smoothed(own), 0),
                     Sum(weight ? Where(counts, Gather(weight, 0, classes), 0) : ToFloat(counts)));
}

// In place of the log of 0, whose gradient would be NaN.
constexpr double kImpossible = -1e30;

Value LogOfSum(const Values& logs) {
  const Value shift = StopGradient(Emit("Max", logs));
  Values terms;
  for (const Value each : logs) terms.push_back(Exp(each - shift));
  return shift + Log(Emit("Sum", terms));
}

Value Lengths(C c, const std::string& key) {
  Values parts = c.Tensors(key);
  for (Value& part : parts) part = Flat(part);
  return Unsqueeze(Concat(parts, 0), {1});
}

// For each sequence, its letters with a blank before, between and after them.
Value LettersWithBlanks(C c, Value lengths, Dim classes) {
  const double blank = c.Number("blank", 0);
  const Value targets = c.Operand("targets", DType::kInt64);
  const Value places = Iota(c.builder, AsDim(Reduce("ReduceMax", lengths, {0, 1})) * 2 + 1);
  const Value is_letter = And(Equal(Mod(places, 2), 1), Less(places / 2, lengths));
  const Value starts =
      targets.rank() == 1 ? CumulativeSum(lengths, 0) - lengths : PlacesOf(lengths) * DimOf(targets, 1).In(c.builder);
  const Value spare = Pad(Flat(targets), 0, {0}, {1}, blank);
  const Value letters = Gather(spare, 0, Where(is_letter, starts + places / 2, -1));
  c.RequireInRange(lengths, {"a length", DimOf(targets, -1) + 1});
  c.RequireInRange(letters, {"a letter", classes});
  return letters;
}

// Connectionist temporal classification, by the forward recursion of Graves and others (2006).
Value Ctc(C c) {
  const Value logs = c.x().rank() == 2 ? Unsqueeze(c.x(), {1}) : c.x();
  const Value frames = Lengths(c, "input_lengths");
  const Value lengths = Lengths(c, "target_lengths");
  c.RequireInRange(frames, {"a length", DimOf(logs, 0) + 1});
  const Value letters = LettersWithBlanks(c, lengths, DimOf(logs, 2));
  const auto shifted = [&](Value x, int64_t by, double fill) {
    return ReshapeTo(Slice(Pad(x, 1, {by}, {0}, fill), 1, 0, -by), DimsOf(letters));
  };
  const Value must_pass_blank = Equal(letters, shifted(letters, 2, c.Number("blank", 0)));
  const Value emitted = GatherElements(logs, 2, ExpandTo(letters, Join({DimOf(logs, 0)}, DimsOf(letters))));
  const Value is_frame = Less(Unsqueeze(Iota(c.builder, DimOf(logs, 0)), {1, 2}), frames);
  const Value start = ExpandTo(Where(Equal(Iota(c.builder, DimOf(letters, 1)), 0), 0, kImpossible), DimsOf(letters));
  const Value last = c.builder.Scan({start}, {Max(emitted, kImpossible), is_frame}, [&](const Values& items) {
    const Value skipped = Where(must_pass_blank, kImpossible, shifted(items[0], 2, kImpossible));
    const Value next = LogOfSum({items[0], shifted(items[0], 1, kImpossible), skipped}) + items[1];
    return Values{ReshapeTo(Where(items[2], next, items[0]), DimsOf(letters))};
  })[0];
  Value losses =
      -LogOfSum({GatherElements(last, 1, lengths * 2), GatherElements(shifted(last, 1, kImpossible), 1, lengths * 2)});
  // PyTorch's gradient has this term too. It vanishes behind a log_softmax.
  losses = losses + OnlyGradient(Sum(Where(is_frame, Sum(Exp(logs), {2}, /*keep_axes=*/true), 0), {0}));
  losses = Where(Greater(losses, -kImpossible / 2), c.Flag("zero_infinity") ? 0 : INFINITY, losses);
  if (c.Int("reduction", kMean) == kMean) losses = losses / ToFloat(Max(lengths, 1));
  return ReducedLoss(c, Squeeze(losses, c.x().rank() == 2 ? Ints{0, 1} : Ints{1}));
}

}  // namespace

Operators LossOperators() {
  return {
      {"mse_loss", [](C c) { return ReducedLoss(c, Square(Error(c))); }},
      {"l1_loss", [](C c) { return ReducedLoss(c, Abs(Error(c))); }},
      {"huber_loss", [](C c) { return ReducedLoss(c, Huber(Error(c), c.Number("delta", 1))); }},
      {"smooth_l1_loss", SmoothL1},
      {"soft_margin_loss", [](C c) { return ReducedLoss(c, Softplus(-c.x() * c.Promoted("target"))); }},
      {"binary_cross_entropy", BinaryCrossEntropy},
      {"binary_cross_entropy_with_logits", BinaryCrossEntropyOfLogits},
      {"kl_div", Divergence},
      {"nll_loss nll_loss_nd nll_loss2d", [](C c) { return Likelihood(c, ClassesLast(c.x())); }},
      {"cross_entropy_loss", [](C c) { return Likelihood(c, LogSoftmax(ClassesLast(c.x()))); }},
      {"ctc_loss", Ctc},
  };
}

}  // namespace onnx_resume::torch::aten
