#include "converters/assemble/named_losses.h"

#include <absl/strings/str_join.h>

#include <algorithm>

#include "converters/assemble/objective.h"
#include "converters/config/options.h"
#include "converters/graph/batch_checks.h"

namespace onnx_resume {
namespace {

using C = NamedLossCall&;

// The reshape makes a target of the wrong length an error, where it might have been broadcast.
Value Target(C c, Value like, DType dtype = DType::kFloat32) {
  ValueInfo info = c.network.builder.InfoOf(like);
  info.name = c.target_name;
  info.type.dtype = dtype;
  return ReshapeTo(c.network.targets.emplace_back(c.network.builder.Leaf(info)), DimsOf(like));
}

Value Weights(C c, const char* key) {
  return c.config.Has(key) ? c.network.builder.Constant(TensorFromJson(c.config.Get(key), DType::kFloat32)) : Value();
}

Value Reduced(C c, Value losses) {
  return c.config.Choice("reduction", {"mean", "sum"}) == "sum" ? Sum(losses)
                                                                : Mean(losses, AxisRange(0, losses.rank()));
}

Value Weighted(C c, Value losses) {
  return Reduced(c, c.config.Has("weight") ? losses * Weights(c, "weight") : losses);
}

// A setting that torch takes only from 0 to `most`.
double Bounded(C c, const char* key, double fallback, double most = INFINITY) {
  const double value = c.config.Number(key, fallback);
  if (value >= 0 && value <= most) return value;
  Refuse(Invalid("'", key, "' is ", value, ", but must be ",
                 value < 0 ? "0 or more." : absl::StrCat("at most ", most, ".")));
}

Value Error(C c) { return c.prediction - Target(c, c.prediction); }

Value Huber(C c, double delta) {
  const Value error = Abs(Error(c));
  return Where(Less(error, delta), 0.5 * Square(error), delta * (error - 0.5 * delta));
}

Value SmoothL1(C c) {
  const double beta = Bounded(c, "beta", 1);
  return Reduced(c, beta == 0 ? Abs(Error(c)) : Huber(c, beta) / beta);
}

Value BinaryWithLogits(C c) {
  const Value y = Target(c, c.prediction);
  const Value positive = c.config.Has("pos_weight") ? y * Weights(c, "pos_weight") : y;
  return Weighted(c, positive * Softplus(-c.prediction) + (1 - y) * Softplus(c.prediction));
}

// torch bounds the logarithms at -100, and the divisor of the gradient at 1e-12.
Value Binary(C c) {
  const Value y = Target(c, c.prediction);
  RefuseBatchIf(Not(And(LessOrEqual(0, y), LessOrEqual(y, 1))),
                "holds a target outside 0 to 1, which binary cross-entropy does not take. Scale it.", c.network, c.run);
  const Value p = StopGradient(c.prediction);
  const Value losses = -(y * Max(Log(p), -100) + (1 - y) * Max(Log(1 - p), -100));
  return Weighted(c, losses + (c.prediction - p) * ((p - y) / Max(p * (1 - p), 1e-12)));
}

Value KlDivergence(C c) {
  const Value y = Target(c, c.prediction);
  const Value losses =
      c.config.Flag("log_target") ? Exp(y) * (y - c.prediction) : y * (Log(Where(Greater(y, 0), y, 1)) - c.prediction);
  if (c.config.Text("reduction") != "batchmean") return Reduced(c, losses);
  return Sum(losses) / ScalarOf(c.network.builder, DimOf(losses, 0), DType::kFloat32);
}

Value OfClasses(C c, bool from_logits) {
  GraphBuilder& builder = c.network.builder;
  const Value scores = MoveAxis(c.prediction, c.config.Int("axis", c.class_axis), -1);
  const Value logs = from_logits ? LogSoftmax(scores) : scores;
  const Value classes = ScalarOf(builder, DimOf(logs, -1), DType::kInt64);
  const double smoothing = from_logits ? Bounded(c, "label_smoothing", 0, 1) : 0;
  const Value weights = Weights(c, "weight");
  const Value weighted = weights ? logs * weights : logs;
  const Value spread = Sum(weighted, {-1}) * (smoothing / ToFloat(classes));
  if (from_logits && c.config.Flag("probabilities")) {
    const Value y = MoveAxis(Target(c, c.prediction), c.config.Int("axis", c.class_axis), -1);
    return Reduced(c, -(Sum(weighted * y, {-1}) * (1 - smoothing) + spread));
  }
  Shape shape = scores.shape();
  shape.pop_back();
  ValueInfo info = builder.InfoOf(scores);
  info.axis_names.pop_back();
  const Value declared =
      c.network.targets.emplace_back(builder.Leaf({c.target_name, {DType::kInt64, shape}, info.axis_names}));
  const Value y = ReshapeTo(declared, DimsOf(scores, 0, scores.rank() - 1));
  const int64_t ignore_index = c.config.Int("ignore_index", -100);
  RequireInRange(declared, {"a class", DimOf(logs, -1), /*counts_from_end=*/false, ignore_index}, c.network, c.run);
  const Value ignored = Equal(y, static_cast<double>(ignore_index));
  const Value labels = Where(ignored, 0, y);
  Value losses = Squeeze(Emit("GatherElements", {weighted, Unsqueeze(labels, {-1})}, {{"axis", -1}}), {-1});
  if (smoothing != 0) losses = losses * (1 - smoothing) + spread;
  const Value total = -Sum(Where(ignored, 0, losses));
  if (c.config.Choice("reduction", {"mean", "sum"}) == "sum") return total;
  return total / Sum(Where(ignored, 0, weights ? Operand(Emit("Gather", {weights, labels})) : Operand(1)));
}

const NamedLoss* FindLoss(std::string_view name) {
  const std::string_view last = name.substr(name.rfind('.') + 1);
  for (const NamedLoss& entry : NamedLosses()) {
    if (entry.name == last || std::ranges::count(entry.short_names, last) > 0) return &entry;
  }
  return nullptr;
}

Value OutputLoss(const Json& loss, OtherLoss other, Value prediction, const std::string& target, Network& network,
                 Run& run) {
  const Json call = loss.is_string() ? ParseCall(loss.get<std::string>()) : loss;
  const std::string name = TextMember(call, "name");
  const NamedLoss* entry = FindLoss(name);
  if (!entry) {
    if (const Value value = other(loss, prediction, target, network, run)) return value;
    Refuse(
        Unsupported("'", name, "' is neither an output of the graph nor a supported loss (", EntryNames(NamedLosses()),
                    ", or one of Keras's). Compute the loss in the exported model, and give the name of that output."));
  }
  return At("the loss " + name, [&] {
    const bool is_torch_name = name == entry->name || name.find('.') != std::string::npos;
    NamedLossCall arguments{Config(Member(call, "kwargs")), ToFloat(prediction), target, network, run,
                            is_torch_name ? 1 : -1};
    const Value result = entry->compute(arguments);
    arguments.config.Finish();
    return result;
  });
}

}  // namespace

const std::vector<NamedLoss>& NamedLosses() {
  static const std::vector<NamedLoss> losses = {
      {"BCELoss", {"binary_cross_entropy"}, Binary},
      {"BCEWithLogitsLoss", {"binary_cross_entropy_with_logits"}, BinaryWithLogits},
      {"CrossEntropyLoss", {"cross_entropy"}, [](C c) { return OfClasses(c, /*from_logits=*/true); }},
      {"HuberLoss", {"huber", "huber_loss"}, [](C c) { return Reduced(c, Huber(c, Bounded(c, "delta", 1))); }},
      {"KLDivLoss", {"kl_div"}, KlDivergence},
      {"L1Loss", {"mae", "l1", "l1_loss"}, [](C c) { return Reduced(c, Abs(Error(c))); }},
      {"MSELoss", {"mse", "mse_loss"}, [](C c) { return Reduced(c, Square(Error(c))); }},
      {"NLLLoss", {"nll", "nll_loss"}, [](C c) { return OfClasses(c, /*from_logits=*/false); }},
      {"SmoothL1Loss", {"smooth_l1", "smooth_l1_loss"}, SmoothL1},
      {"SoftMarginLoss",
       {"soft_margin_loss"},
       [](C c) { return Reduced(c, Softplus(-Target(c, c.prediction) * c.prediction)); }},
  };
  return losses;
}

void AddLoss(const Json& given, OtherLoss other, Forward& forward, Run& run) {
  Network& network = *forward.network;
  const Strings& names = forward.output_names;
  if (given.is_null()) {
    Refuse(
        Invalid("the loss is in neither the checkpoint nor the graph. Give it with --loss: cross_entropy, mse or "
                "another name, or one of the graph's outputs (",
                SomeOf(names), ")."));
  }
  network.builder.SetPrefix("loss/");
  run.source.loss = given;
  if (const auto own = std::ranges::find(names, given.is_string() ? given.get<std::string>() : "");
      own != names.end()) {
    const Value value = forward.outputs[own - names.begin()];
    if (!IsFloat(value.dtype()))
      Refuse(Invalid("the output '", *own, "' is ", NameOf(value.dtype()), ", so it cannot be the loss."));
    if (ElementCount(value.shape()) != 1) run.Conclude("The loss is the mean of the output '" + *own + "'.");
    network.loss = Mean(value, AxisRange(0, value.rank()));
    return;
  }
  const Objective objective = Objective::From(given);
  std::vector<OutputName> outputs;
  for (const std::string& name : names) outputs.push_back({"", name});
  if (IsSingleLoss(objective.loss) && outputs.size() > 1) {
    run.Ask({"Does the loss read another output than '" + names[0] + "'? Give a JSON object with a loss for each name.",
             "loss",
             {"FILE.json"},
             "The loss is on the first output, '" + names[0] + "'."});
    outputs.resize(1);
  }
  network.loss = TotalLoss(objective, outputs, {}, network.builder,
                           [&](size_t output, const Json& loss, const std::string& target) {
                             return OutputLoss(loss, other, forward.outputs[output], target, network, run);
                           });
}

}  // namespace onnx_resume
