#include "converters/torch/optimizer/classes.h"

#include <absl/strings/match.h>

#include <algorithm>
#include <cfloat>

#include "base/refusal.h"
#include "base/registry.h"

namespace onnx_resume::torch {
namespace {

Spec With(Spec spec, const char* key, Setting value) {
  spec.settings[key] = std::move(value);
  return spec;
}

Spec WithNonzero(Spec spec, const char* key, double value) {
  return value == 0 ? spec : With(std::move(spec), key, value);
}

double Item(Config& c, const char* key, size_t index) {
  const std::vector<double> numbers = c.Numbers(key);
  if (index >= numbers.size()) Refuse(Invalid("'", key, "' needs at least ", index + 1, " numbers."));
  return numbers[index];
}

Spec Moments(Config& c, const char* kind, const char* epsilon_at) {
  return {kind,
          {{"beta1", Item(c, "betas", 0)},
           {"beta2", Item(c, "betas", 1)},
           {"epsilon", c.Number("eps")},
           {"epsilon_at", epsilon_at},
           {"double_scalars", true}}};
}

Spec Adam(Config& c) { return With(Moments(c, "adam", "corrected"), "amsgrad", c.Flag("amsgrad")); }

Spec Sgd(Config& c) {
  const Spec rule = WithNonzero({"momentum", {{"momentum", c.Number("momentum")}, {"nesterov", c.Flag("nesterov")}}},
                                "dampening", c.Number("dampening"));
  return rule.Number("momentum") == 0 ? Spec{"sgd"} : rule;
}

Spec Adagrad(Config& c) {
  return WithNonzero({"adagrad",
                      {{"epsilon", c.Number("eps")},
                       {"epsilon_at", "outside"},
                       {"initial_accumulator", c.Number("initial_accumulator_value")}}},
                     "rate_decay", c.Number("lr_decay"));
}

Spec RmsProp(Config& c) {
  return WithNonzero({"rmsprop",
                      {{"rho", c.Number("alpha")},
                       {"epsilon", c.Number("eps")},
                       {"epsilon_at", "outside"},
                       {"centered", c.Flag("centered")}}},
                     "momentum", c.Number("momentum"));
}

Spec Adafactor(Config& c) {
  const Json& epsilons = c.Get("eps");
  return WithNonzero({"adafactor",
                      {{"beta2_decay", c.Number("beta2_decay")},
                       {"epsilon1", epsilons.at(0).is_null() ? FLT_EPSILON : epsilons[0].get<double>()},
                       {"epsilon2", epsilons.at(1).get<double>()},
                       {"epsilon_at", "floor"},
                       {"clip_threshold", c.Number("d")}}},
                     "weight_decay", c.Number("weight_decay"));
}

// As the Trainer sets it up.
Spec TransformersAdafactor(Config& c) {
  c.RequireOff({"beta1", "relative_step", "scale_parameter", "warmup_init"});
  return {"adafactor",
          {{"beta2_decay", c.Number("decay_rate")},
           {"epsilon1", Item(c, "eps", 0)},
           {"clip_threshold", c.Number("clip_threshold")},
           {"absolute_rate", true}}};
}

Spec TransformersAdamW(Config& c) {
  if (!c.Flag("correct_bias")) Refuse(Unsupported("'correct_bias' is off, which we cannot continue exactly."));
  return WithNonzero(Moments(c, "adam", "raw"), "decay_after", c.Number("weight_decay"));
}

Spec AveragedSgd(Config& c) {
  return {"averaged_sgd",
          {{"lambda", c.Number("lambd")},
           {"power", c.Number("alpha")},
           {"start", c.Number("t0")},
           {"initial_rate", c.Number("lr")}}};
}

Spec Rprop(Config& c) {
  return {"rprop",
          {{"shrink", Item(c, "etas", 0)},
           {"grow", Item(c, "etas", 1)},
           {"min", Item(c, "step_sizes", 0)},
           {"max", Item(c, "step_sizes", 1)},
           {"initial_rate", c.Number("lr")}}};
}

Spec Muon(Config& c) {
  const Spec rule{"muon",
                  {{"momentum", c.Number("momentum")},
                   {"nesterov", c.Flag("nesterov")},
                   {"iterations", c.Int("ns_steps")},
                   {"a", Item(c, "ns_coefficients", 0)},
                   {"b", Item(c, "ns_coefficients", 1)},
                   {"c", Item(c, "ns_coefficients", 2)},
                   {"epsilon", c.Number("eps")},
                   {"averaged", true},
                   {"bfloat16", true}}};
  if (rule.Integer("iterations") >= 100) Refuse(Invalid("'ns_steps' must be below 100."));
  const std::string adjustment = c.Choice("adjust_lr_fn", {"original", "match_rms_adamw", "spectral_unclamped"});
  return adjustment == "match_rms_adamw" ? With(rule, "rms_rate", 0.2)
                                         : With(rule, "least_aspect", adjustment == "original" ? 1.0 : 0.0);
}

std::vector<OptimizerClass> MakeClasses() {
  const std::map<std::string, std::string> moments = {
      {"m", "exp_avg"}, {"v", "exp_avg_sq"}, {"v_max", "max_exp_avg_sq"}, {"momentum_product", "mu_product"}};
  constexpr std::string_view kTorch = "torch.optim";
  return {
      {"Muon",
       kTorch,
       R"({"lr": 1e-3, "weight_decay": 0.1, "momentum": 0.95, "nesterov": true, "ns_coefficients": [3.4445, -4.775, 2.0315], "eps": 1e-7, "ns_steps": 5, "adjust_lr_fn": null})",
       {"ns_coefficients"},
       {{"momentum", "momentum_buffer"}},
       Muon,
       "rate_scaled"},
      {"SGD",
       kTorch,
       R"({"lr": 1e-3, "momentum": 0, "dampening": 0, "weight_decay": 0, "nesterov": false})",
       {"dampening"},
       {{"momentum", "momentum_buffer"}},
       Sgd},
      {"Adam",
       kTorch,
       R"({"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0, "amsgrad": false, "decoupled_weight_decay": false})",
       {"amsgrad"},
       moments,
       Adam},
      {"AdamW",
       kTorch,
       R"({"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.01, "amsgrad": false, "decoupled_weight_decay": true})",
       {"amsgrad"},
       moments,
       Adam},
      {"NAdam",
       kTorch,
       R"({"lr": 2e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0, "momentum_decay": 4e-3, "decoupled_weight_decay": false})",
       {"momentum_decay"},
       moments,
       [](Config& c) { return With(Moments(c, "nadam", "corrected"), "momentum_decay", c.Number("momentum_decay")); }},
      {"RAdam",
       kTorch,
       R"({"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0, "decoupled_weight_decay": false})",
       {"betas", "decoupled_weight_decay", "foreach"},
       moments,
       [](Config& c) { return With(Moments(c, "radam", "raw"), "threshold", 5.0); }},
      {"Adamax",
       kTorch,
       R"({"lr": 2e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0})",
       {"exp_inf"},
       {{"m", "exp_avg"}, {"u", "exp_inf"}},
       [](Config& c) { return Moments(c, "adamax", "max"); }},
      {"Adagrad",
       kTorch,
       R"({"lr": 1e-2, "lr_decay": 0, "eps": 1e-10, "weight_decay": 0, "initial_accumulator_value": 0})",
       {"lr_decay"},
       {{"accumulator", "sum"}},
       Adagrad},
      {"Adadelta",
       kTorch,
       R"({"lr": 1.0, "rho": 0.9, "eps": 1e-6, "weight_decay": 0})",
       {"rho", "eps"},
       {{"v", "square_avg"}, {"delta", "acc_delta"}},
       [](Config& c) { return Spec{"adadelta", {{"rho", c.Number("rho")}, {"epsilon", c.Number("eps")}}}; }},
      {"RMSprop",
       kTorch,
       R"({"lr": 1e-2, "momentum": 0, "alpha": 0.99, "eps": 1e-8, "centered": false, "weight_decay": 0})",
       {"centered"},
       {{"v", "square_avg"}, {"momentum", "momentum_buffer"}, {"mean", "grad_avg"}},
       RmsProp},
      {"Adafactor",
       kTorch,
       R"({"lr": 1e-2, "beta2_decay": -0.8, "eps": [null, 1e-3], "d": 1.0, "weight_decay": 0})",
       {"beta2_decay"},
       {{"row", "row_var"}, {"column", "col_var"}, {"v", "variance"}},
       Adafactor,
       ""},
      {"ASGD",
       kTorch,
       R"({"lr": 1e-2, "lambd": 1e-4, "alpha": 0.75, "t0": 1e6, "weight_decay": 0})",
       {"lambd"},
       {{"mean_weight", "ax"}, {"eta", "eta"}, {"mu", "mu"}},
       AveragedSgd},
      {"Rprop",
       kTorch,
       R"({"lr": 1e-2, "etas": [0.5, 1.2], "step_sizes": [1e-6, 50]})",
       {"etas"},
       {{"previous", "prev"}, {"step_size", "step_size"}},
       Rprop,
       ""},
      {"AdamW",
       "transformers",
       R"({"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-6, "weight_decay": 0, "correct_bias": true})",
       {"correct_bias"},
       moments,
       TransformersAdamW,
       ""},
      {"Adafactor",
       "transformers",
       R"({"lr": 1e-3, "eps": [1e-30, 1e-3], "clip_threshold": 1.0, "decay_rate": -0.8, "weight_decay": 0})",
       {"decay_rate", "relative_step"},
       {{"row", "exp_avg_sq_row"}, {"column", "exp_avg_sq_col"}, {"v", "exp_avg_sq"}},
       TransformersAdafactor,
       "rate_scaled"},
      {"SparseAdam",
       kTorch,
       R"({"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8})",
       {"betas", "eps", "maximize"},
       moments,
       [](Config& c) { return Moments(c, "adam", "raw"); },
       ""},
  };
}

}  // namespace

std::string OptimizerClass::FullName() const { return absl::StrCat(module, ".", name); }

const std::vector<OptimizerClass>& OptimizerClasses() {
  static const std::vector<OptimizerClass> classes = MakeClasses();
  return classes;
}

const OptimizerClass* FindOptimizerClass(std::string_view name) {
  const size_t dot = name.rfind('.');
  for (const OptimizerClass& type : OptimizerClasses()) {
    if (absl::EqualsIgnoreCase(type.name, name.substr(dot + 1)) &&
        (dot == std::string_view::npos || name.starts_with(type.module)))
      return &type;
  }
  return nullptr;
}

const OptimizerClass& RecognizeOptimizer(const Json& groups, const std::set<std::string>& slots) {
  const Json& first = groups.at(0);
  if (first.contains("history_size"))
    Refuse(
        Unsupported("LBFGS evaluates the loss several times in a step, which a run cannot. Go on with "
                    "--fresh-optimizer --optimizer NAME."));
  const auto shown = [&](std::string_view sign) { return first.contains(sign) || slots.contains(std::string(sign)); };
  const auto type = std::ranges::find_if(
      OptimizerClasses(), [&](const OptimizerClass& each) { return std::ranges::all_of(each.signs, shown); });
  if (type == OptimizerClasses().end() || (type->name == "SparseAdam" && first.contains("weight_decay"))) {
    Refuse(Unsupported("the optimizer's state does not show its class. If it is one of torch's (",
                       EntryNames(OptimizerClasses()), "), name it with --optimizer."));
  }
  if (type->name != "Adam") return *type;
  return Member(first, "decoupled_weight_decay") == true ? *FindOptimizerClass("AdamW") : *type;
}

Json CompleteOptions(const OptimizerClass& type, const Json& options) {
  Json complete = ParseJson(type.defaults);
  complete.update(options);
  return complete;
}

Group ReadGroup(const OptimizerClass& type, Config& options) {
  options.Ignore({"foreach", "fused", "capturable", "differentiable"});
  Group group{.rule = type.read_rule(options), .rate = {options.Number("lr")}, .maximize = options.Flag("maximize")};
  const bool decoupled = options.Flag("decoupled_weight_decay");
  if (type.name == "AdamW" && type.decay == "coupled" && !decoupled)
    Refuse(Invalid("its weight decay is not decoupled, so it is Adam and not AdamW."));
  if (const double amount = type.decay.empty() ? 0 : options.Number("weight_decay"); amount != 0) {
    group.decay = {decoupled ? "rate_scaled" : std::string(type.decay), {amount}};
  }
  return group;
}

LossScale LossScaleOf(const Json& state) {
  Config scaler(state);
  return {.scale = scaler.Number("scale"),
          .growth_steps = scaler.Count("growth_interval"),
          .good_steps = scaler.Int("_growth_tracker"),
          .growth_factor = scaler.Number("growth_factor"),
          .backoff_factor = scaler.Number("backoff_factor")};
}

}  // namespace onnx_resume::torch
