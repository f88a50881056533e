#include "converters/keras/losses/losses.h"

#include <algorithm>
#include <numbers>

#include "converters/keras/model/regularizers.h"

namespace onnx_resume::keras {
namespace {

using C = LossCall&;
using Target = LossEntry::Target;

Value MeanOfLast(Value x) { return Mean(x, {-1}); }

// Labels become -1 and 1 only if the whole batch is 0 and 1.
Value Margin(C c) {
  const Value binary = Equal(Sum(Abs(c.y * (c.y - 1))), 0);
  const Value signs = c.dialect.standalone() ? c.y : Where(binary, 2 * c.y - 1, c.y);
  return Max(1 - signs * c.p(), 0);
}

Value Huber(C c) {
  const double delta = c.config.Number("delta", 1);
  const Value error = Abs(c.p() - c.y);
  return MeanOfLast(Where(LessOrEqual(error, delta), 0.5 * Square(error), delta * error - 0.5 * delta * delta));
}

Value CosineSimilarity(C c) {
  const Ints axes = c.config.Axes(c.p().rank());
  const double smallest = c.dialect.keras3() ? kEpsilon : 1e-6;
  return -Sum(UnitNormalize(c.y, axes, smallest) * UnitNormalize(c.p(), axes, smallest), axes);
}

Value KlDivergence(C c) {
  const Value y = Clamp(c.y, kEpsilon, 1);
  return Sum(y * Log(y / Clamp(c.p(), kEpsilon, 1)), {-1});
}

Value SumOverAxis(C c, Value x) { return Sum(x, c.config.IntList("axis", AxisRange(0, x.rank()))); }

Value Dice(C c) {
  return 1 - 2 * SumOverAxis(c, c.y * c.p()) / (SumOverAxis(c, c.y) + SumOverAxis(c, c.p()) + kEpsilon);
}

Value Tversky(C c) {
  const Value overlap = SumOverAxis(c, c.y * c.p());
  // Keras 3.16 exchanged the two weights.
  const bool exchanged = c.dialect.AtLeast(3, 16);
  const Value missed = SumOverAxis(c, (1 - c.p()) * c.y) * c.config.Number(exchanged ? "beta" : "alpha", 0.5);
  const Value added = SumOverAxis(c, c.p() * (1 - c.y)) * c.config.Number(exchanged ? "alpha" : "beta", 0.5);
  return 1 - overlap / (overlap + missed + added + kEpsilon);
}

// Over all pairs in the batch. A sample without a partner of its class, or of another, is left out.
Value Circle(C c) {
  const double gamma = c.config.Number("gamma", 80);
  const double margin = c.config.Number("margin", 0.4);
  const Value distance = Max(1 - MatMul(c.p(), Transpose(c.p(), {1, 0})), 0);
  const Value same = Equal(Unsqueeze(c.y, {1}), c.y);
  const Value rows = Iota(BuilderOf(c.y), DimOf(c.y, 0));
  const Value positive =
      c.config.Flag("remove_diagonal", true) ? And(same, Not(Equal(Unsqueeze(rows, {1}), rows))) : same;
  const auto pooled = [](Value pairs, Value scores) {
    return Reduce("ReduceLogSumExp", Where(pairs, scores, -1e30), {1});
  };
  const Value loss = Softplus(pooled(positive, -gamma * Max(margin + distance, 0) * (margin - distance)) +
                              pooled(Not(same), gamma * Max(1 + margin - distance, 0) * (1 - margin - distance)));
  c.kept = Greater(loss, 0);
  return loss;
}

// An activation that is not the loss's own, or one under from_logits, is undone only from TensorFlow 2.4 on.
bool DependsOnTensorFlowRelease(const LossEntry& entry, LossCall& call) {
  if (!call.dialect.AtLeast(2, 4) || call.dialect.AtLeast(2, 5) || !entry.name.ends_with("Crossentropy")) return false;
  const GraphBuilder& builder = BuilderOf(call.p());
  const bool sigmoid = builder.node(builder.ProducerOf(call.p())).op == "Sigmoid";
  return sigmoid != entry.name.starts_with("Binary") || call.config.Flag("from_logits");
}

Value DeclareTarget(const LossEntry& entry, LossCall& call, const std::string& name) {
  GraphBuilder& builder = BuilderOf(call.p());
  ValueInfo info = builder.InfoOf(call.p());
  Shape shape = call.p().shape();
  if (entry.target != Target::kValues) {
    const int64_t axis = Axis(call.config.Int("axis", -1), call.p().rank());
    shape.erase(shape.begin() + axis);
    info.axis_names.erase(info.axis_names.begin() + axis);
  }
  if (entry.target == Target::kSequence) {
    shape.back() = -1;
    info.axis_names.back() = name + "_length";
  }
  return builder.Leaf(
      {name, {entry.target == Target::kValues ? DType::kFloat32 : DType::kInt64, shape}, info.axis_names});
}

Value WeightsOfClasses(Value y, const Json& by_class) {
  if (y.rank() == 2)
    y = y.shape()[1] == 1 ? Squeeze(y, {1}) : Emit("ArgMax", {y}, {{"axis", int64_t{1}}, {"keepdims", int64_t{0}}});
  if (y.rank() != 1) Refuse(Invalid("class weights need one class for each sample, as in Keras."));
  const Value classes = Emit("Round", {ToFloat(y)});
  Value weights = FullLike(classes, 1);
  for (const auto& [key, weight] : by_class.items())
    weights = Where(Equal(classes, std::stod(key)), weight.get<double>(), weights);
  return weights;
}

// All outputs share the sample weights, which stay the last of the targets.
Value WeightsFor(LossCall& call, const Json& weighting) {
  Values& targets = call.network.targets;
  if (weighting.is_null()) return {};
  if (weighting.contains("class_weight")) {
    if (targets.size() > 1) Refuse(Invalid("class weights go with a model of one output, as in Keras."));
    return WeightsOfClasses(call.y, weighting["class_weight"]);
  }
  const Json& rank = weighting.at("sample_weight");
  if (!rank.is_number() || rank < 1 || rank > call.y.rank())
    Refuse(Unsupported("the sample weights are not one array for the first axes of the targets."));
  if (targets.size() > 1) {
    std::swap(targets.back(), targets.end()[-2]);
    return targets.back();
  }
  ValueInfo info = call.network.builder.InfoOf(call.y);
  Shape shape = call.y.shape();
  shape.resize(rank);
  info.axis_names.resize(rank);
  return targets.emplace_back(call.network.builder.Leaf({"sample_weight", {DType::kFloat32, shape}, info.axis_names}));
}

Value Reduced(LossCall& call, Value values, Value weights) {
  if (call.config.Mentions("reduction") && !call.config.Has("reduction")) call.config.Set("reduction", "none");
  const std::string reduction =
      call.config.Choice("reduction", {"sum_over_batch_size", "auto", "mean", "mean_with_sample_weight", "sum"});
  Value kept = call.prediction.mask;
  if (call.kept) kept = kept ? And(kept, call.kept) : call.kept;
  if (weights) {
    if (weights.rank() == values.rank() + 1 && weights.shape().back() == 1) weights = Squeeze(weights, {-1});
    if (weights.rank() == values.rank() - 1 || !call.dialect.keras3())
      weights = Unsqueeze(weights, AxisRange(weights.rank(), values.rank()));
    if (weights.rank() != values.rank())
      Refuse(Unsupported("the sample weights ", ShapeText(weights.shape()), " do not fit its losses ",
                         ShapeText(values.shape()), "."));
    if (call.dialect.standalone())
      Refuse(Unsupported("sample weights are not supported for Keras before 2.4. Leave the weights out."));
    values = values * weights;
    if (reduction == "mean_with_sample_weight") {
      const Value total = Sum(kept ? Where(kept, weights, 0) : weights);
      return Sum(kept ? Where(kept, values, 0) : values) / Where(Equal(total, 0), 1, total);
    }
  }
  if (!kept) return reduction == "sum" ? Sum(values) : Mean(values, AxisRange(0, values.rank()));
  if (kept.rank() != values.rank())
    Refuse(Unsupported("the output's mask ", ShapeText(kept.shape()), " does not fit its losses ",
                       ShapeText(values.shape())));
  const Value total = Sum(Where(kept, values, 0));
  if (reduction == "sum") return total;
  // In between, masked values counted in the divisor.
  const bool counts_kept = call.dialect.AtLeast(2, 10) || (call.dialect.standalone() && !call.dialect.AtLeast(2, 3));
  return total / (counts_kept ? Max(Sum(ToFloat(kept)), 1) : Sum(FullLike(values, 1)));
}

}  // namespace

const std::vector<LossEntry>& Losses() {
  static const std::vector<LossEntry> losses = {
      {"BinaryCrossentropy", {"bce"}, BinaryCrossentropy},
      {"BinaryFocalCrossentropy", {}, BinaryFocalCrossentropy},
      {"CategoricalCrossentropy", {}, CategoricalCrossentropy},
      {"CategoricalFocalCrossentropy", {}, CategoricalFocalCrossentropy},
      {"CategoricalGeneralizedCrossEntropy", {}, GeneralizedCrossentropy, Target::kClasses},
      {"CategoricalHinge",
       {},
       [](C c) { return Max(Reduce("ReduceMax", (1 - c.y) * c.p(), {-1}) - Sum(c.y * c.p(), {-1}) + 1, 0); }},
      {"Circle", {}, Circle, Target::kClasses},
      {"CosineSimilarity", {}, CosineSimilarity},
      {"CTC", {}, Ctc, Target::kSequence},
      {"Dice", {}, Dice},
      {"Hinge", {}, [](C c) { return MeanOfLast(Margin(c)); }},
      {"Huber", {"huberloss"}, Huber},
      {"KLDivergence", {"kld", "kullbackleiblerdivergence"}, KlDivergence},
      {"LogCosh", {}, [](C c) { return MeanOfLast(c.p() - c.y + Softplus((c.p() - c.y) * -2) - std::numbers::ln2); }},
      {"MeanAbsoluteError", {"mae"}, [](C c) { return MeanOfLast(Abs(c.p() - c.y)); }},
      {"MeanAbsolutePercentageError",
       {"mape"},
       [](C c) { return 100 * MeanOfLast(Abs((c.y - c.p()) / Max(Abs(c.y), kEpsilon))); }},
      {"MeanSquaredError", {"mse"}, [](C c) { return MeanOfLast(Square(c.p() - c.y)); }},
      {"MeanSquaredLogarithmicError",
       {"msle"},
       [](C c) { return MeanOfLast(Square(Log(Max(c.p(), kEpsilon) + 1) - Log(Max(c.y, kEpsilon) + 1))); }},
      {"Poisson", {}, [](C c) { return MeanOfLast(c.p() - c.y * Log(c.p() + kEpsilon)); }},
      {"SparseCategoricalCrossentropy", {}, SparseCategoricalCrossentropy, Target::kClasses},
      {"SquaredHinge", {}, [](C c) { return MeanOfLast(Square(Margin(c))); }},
      {"Tversky", {}, Tversky},
  };
  return losses;
}

const LossEntry& FindLoss(const Json& loss, Config& config) {
  Json named = loss;
  if (TextMember(loss, "class_name") == "LossFunctionWrapper") named = config.Get("fn");
  config.Ignore({"fn", "name", "dtype"});
  const bool is_function = TextMember(named, "class_name") == "function";
  const std::string name =
      named.is_string() ? named.get<std::string>() : TextMember(named, is_function ? "config" : "class_name");
  // Keras writes its own functions with the module "builtins" too.
  const bool own = IsBuiltIn(named) || (is_function && TextMember(named, "module") == "builtins");
  for (const LossEntry& entry : Losses()) {
    if (own && (Folded(entry.name) == Folded(name) || std::ranges::count(entry.aliases, Folded(name)) > 0))
      return entry;
  }
  Refuse(Unsupported("the loss '", name,
                     "' is custom code, or is not supported. If one of Keras's own computes the same, give it with "
                     "--loss; or keep only the optimizer's state with --no-graph."));
}

Value LossOnGraphOutput(const Json& loss, Value prediction, const std::string& target, Network& network, Run& run) {
  Config config({});
  if (!loss.contains("class_name") && !Attempt([&] { FindLoss(loss, config); }).ok()) return {};
  return OutputLoss(loss, FlowOfGraphOutput(prediction), target, Dialect::FromVersion("3.15"), network, run);
}

Flow FlowOfGraphOutput(Value output) {
  const GraphBuilder& builder = BuilderOf(output);
  if (builder.ProducerOf(output) < 0) return {output};
  const BuiltNode& last = builder.node(builder.ProducerOf(output));
  const bool activates =
      last.op == "Sigmoid" || (last.op == "Softmax" && Axis(last.Int("axis", -1), output.rank()) == output.rank() - 1);
  return {.value = output, .logits = activates ? last.in[0] : Value()};
}

Value OutputLoss(const Json& loss, const Flow& prediction, const std::string& target_name, const Dialect& dialect,
                 Network& network, Run& run, const Json& weighting) {
  const Json& settings = Member(loss, "config");
  LossCall call{Config(settings.is_object() ? settings : Json()), dialect, prediction, network, run};
  const LossEntry& entry = FindLoss(loss, call.config);
  return At(absl::StrCat("the loss ", entry.name), [&] {
    const char* unsaved = entry.name == "Huber" ? "delta" : entry.name == "CosineSimilarity" ? "axis" : nullptr;
    if (unsaved && settings.is_object() && !call.config.Mentions(unsaved)) {
      run.Ask({absl::StrCat("This Keras does not save the ", unsaved, " of ", entry.name,
                            entry.name == "Huber" ? ". What was it?" : ". Was it another than the last?"),
               "loss",
               {"FILE.json"},
               entry.name == "Huber" ? "" : "CosineSimilarity is over the last axis."});
    }
    if (prediction.logits && DependsOnTensorFlowRelease(entry, call))
      run.Assume(
          "TensorFlow 2.3 clipped probabilities at 1e-7 and 2.4 did not, under one version number. The run does not.");
    call.prediction.value = ToFloat(prediction.value);
    call.y = network.targets.emplace_back(DeclareTarget(entry, call, target_name));
    const Value reduced = Reduced(call, entry.compute(call), WeightsFor(call, weighting));
    call.config.Finish();
    return reduced;
  });
}

}  // namespace onnx_resume::keras
