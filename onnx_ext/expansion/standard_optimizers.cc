#include "onnx_ext/expansion/standard_optimizers.h"

#include "base/refusal.h"
#include "onnx_ext/graph/ops.h"

namespace onnx_resume {
namespace {

void ApplyOperator(RuleCall& call, const std::string& op, Value time, const Strings& slots, Attributes attributes) {
  GraphBuilder& builder = BuilderOf(call.weight);
  Values inputs = {call.rate, time, call.weight, call.gradient};
  for (const std::string& slot : slots) inputs.push_back(call.slots[slot]);
  const std::vector<TensorType> types(1 + slots.size(), builder.TypeOf(call.weight));
  const Values outputs =
      builder.Add({.op = op, .domain = kTrainingDomain, .attributes = std::move(attributes)}, inputs, types);
  call.weight = outputs[0];
  for (size_t i = 0; i < slots.size(); ++i) call.slots[slots[i]] = outputs[1 + i];
}

// The rules compute in float32, so these are the operators' own formulas.
void ApplyInDouble(const Spec& rule, RuleCall& c) {
  const Value g = c.gradient;
  if (rule.kind == "adam") {
    const double beta1 = rule.Number("beta1");
    const double beta2 = rule.Number("beta2");
    const Value time = ToDouble(c.count + 1);
    const Value m = c.slots["m"] = beta1 * c.slots["m"] + (1 - beta1) * g;
    const Value v = c.slots["v"] = beta2 * c.slots["v"] + (1 - beta2) * Square(g);
    const Value rate = c.rate * Sqrt(1 - Pow(beta2, time)) / (1 - Pow(beta1, time));
    c.weight = c.weight - rate * m / (Sqrt(v) + rule.Number("epsilon"));
  } else if (rule.kind == "adagrad") {
    const Value squares = c.slots["accumulator"] = c.slots["accumulator"] + Square(g);
    c.weight = c.weight - c.rate * g / (Sqrt(squares) + rule.Number("epsilon"));
  } else {
    const double momentum = rule.Number("momentum");
    const Value share = 1 - ToDouble(Greater(c.count, 0)) * rule.Number("dampening");
    const Value buffer = c.slots["momentum"] = momentum * c.slots["momentum"] + share * g;
    c.weight = c.weight - c.rate * (rule.Flag("nesterov") ? g + momentum * buffer : buffer);
  }
}

}  // namespace

bool IsStandardOptimizer(const Node& node) {
  return node.domain == kTrainingDomain && (node.op == "Adam" || node.op == "Adagrad" || node.op == "Momentum");
}

bool ApplyStandardOperator(RuleCall& call) {
  const Spec& rule = *call.settings.spec;
  const auto number = [&](const char* key) { return static_cast<float>(rule.Number(key)); };
  if (call.summed_squares || call.has_scheduled_settings || rule.Is("double_scalars", true) ||
      rule.Has("decay_after") || rule.Has("rate_decay"))
    return false;
  if (rule.kind == "adam" && rule.Text("epsilon_at") == "raw" && !rule.Flag("amsgrad") && !rule.Has("rate_scale")) {
    ApplyOperator(call, "Adam", call.count + 1, {"m", "v"},
                  {{"alpha", number("beta1")}, {"beta", number("beta2")}, {"epsilon", number("epsilon")}});
  } else if (rule.kind == "adagrad" && rule.Text("epsilon_at") == "outside") {
    ApplyOperator(call, "Adagrad", call.count, {"accumulator"}, {{"epsilon", number("epsilon")}});
  } else if (rule.kind == "momentum" && !rule.Flag("rate_in_buffer")) {
    ApplyOperator(call, "Momentum", call.count, {"momentum"},
                  {{"alpha", number("momentum")},
                   {"beta", static_cast<float>(1 - rule.Number("dampening"))},
                   {"norm_coefficient", 0.0F},
                   {"mode", rule.Flag("nesterov") ? "nesterov" : "standard"}});
  } else {
    return false;
  }
  return true;
}

StandardOptimizer ReadStandardOptimizer(const Node& node, const std::function<double(float)>& widen) {
  const auto number = [&](const char* key, float fallback = 0) { return widen(node.Get(key, fallback)); };
  StandardOptimizer optimizer;
  optimizer.coupled_decay = number("norm_coefficient");
  if (node.op == "Adam") {
    optimizer.rule = {"adam",
                      {{"beta1", number("alpha", 0.9F)},
                       {"beta2", number("beta", 0.999F)},
                       {"epsilon", number("epsilon", 1e-6F)},
                       {"epsilon_at", "raw"}}};
    optimizer.slots = {"m", "v"};
    optimizer.decay_after = number("norm_coefficient_post");
  } else if (node.op == "Adagrad") {
    optimizer.rule = {"adagrad", {{"epsilon", number("epsilon", 1e-6F)}, {"epsilon_at", "outside"}}};
    optimizer.slots = {"accumulator"};
    optimizer.rate_decay = number("decay_factor");
  } else {
    const auto mode = node.Get<std::string>("mode");
    if (mode != "nesterov" && mode != "standard")
      Refuse(Invalid(node.Label(), " has the mode '", mode, "', not standard or nesterov"));
    optimizer.rule = {"momentum", {{"momentum", number("alpha")}, {"nesterov", mode == "nesterov"}}};
    if (number("beta") != 1) optimizer.rule.settings["dampening"] = 1 - number("beta");
    optimizer.slots = {"momentum"};
  }
  const size_t per_weight = 1 + optimizer.slots.size();
  optimizer.weight_count = node.outputs.size() / per_weight;
  if (node.outputs.size() % per_weight != 0 || node.inputs.size() != 2 + optimizer.weight_count * (per_weight + 1)) {
    Refuse(Invalid(node.Label(), " has ", node.inputs.size(), " inputs and ", node.outputs.size(),
                   " outputs. It needs R, T, and ", per_weight + 1, " inputs and ", per_weight,
                   " outputs for each weight."));
  }
  return optimizer;
}

Value RateOfUpdate(const StandardOptimizer& optimizer, const Values& inputs) {
  const Value rate = Cast(inputs.at(0), inputs.at(2).dtype());
  return optimizer.rate_decay == 0 ? rate : rate / (1 + Cast(inputs[1], rate.dtype()) * optimizer.rate_decay);
}

Values ExpandStandardOptimizer(const StandardOptimizer& optimizer, const Values& inputs) {
  const DType dtype = inputs.at(2) ? inputs[2].dtype() : DType::kUnknown;
  const auto has_that_type = [&](Value input) { return input && input.dtype() == dtype; };
  if ((dtype != DType::kFloat32 && dtype != DType::kFloat64) ||
      !std::all_of(inputs.begin() + 2, inputs.end(), has_that_type))
    Refuse(Invalid("its weights, gradients and state must all be float, or all double. Cast them first."));
  GraphBuilder& builder = BuilderOf(inputs[2]);
  const Value rate = RateOfUpdate(optimizer, inputs);
  Value count = inputs[1];
  // Adam's T numbers the update from 1. T = 0 means no bias correction, as does a count that is large enough.
  if (optimizer.rule.kind == "adam") count = Where(Greater(count, 0), count - 1, 0x1p40);

  const size_t weights = optimizer.weight_count;
  Values outputs(weights * (1 + optimizer.slots.size()));
  for (size_t w = 0; w < weights; ++w) {
    const auto input = [&](size_t block) { return inputs[2 + block * weights + w]; };
    RuleCall call{BoundSpec::OfConstants(builder, optimizer.rule), rate, count, input(0), input(1)};
    if (optimizer.coupled_decay != 0) call.gradient = call.gradient + call.weight * optimizer.coupled_decay;
    for (size_t s = 0; s < optimizer.slots.size(); ++s) call.slots[optimizer.slots[s]] = input(2 + s);
    dtype == DType::kFloat32 ? ApplyRule(call) : ApplyInDouble(optimizer.rule, call);
    outputs[w] = call.weight * (1 - optimizer.decay_after);
    for (size_t s = 0; s < optimizer.slots.size(); ++s) outputs[(1 + s) * weights + w] = call.slots[optimizer.slots[s]];
  }
  return outputs;
}

}  // namespace onnx_resume
