#include "converters/torch/optimizer/classes.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <cfloat>
#include <ranges>

#include "base/refusal.h"
#include "base/registry.h"

namespace onnx_resume::torch {
namespace {

using enum Argument::Trait;

// A sign that no state has, for a class whose state looks like another's.
constexpr std::string_view kOnlyByName = "its name";

void DefaultFloor(Spec& spec, double& /*rate*/) { spec.settings.emplace("epsilon1", double{FLT_EPSILON}); }

void MuonAdjustment(Config& c, Spec& rule) {
  if (rule.Integer("iterations") >= 100) Refuse(Invalid("'ns_steps' must be below 100."));
  const std::string adjustment = c.Choice("adjust_lr_fn", {"original", "match_rms_adamw", "spectral_unclamped"});
  if (adjustment == "match_rms_adamw") {
    rule.settings["rms_rate"] = 0.2;
  } else {
    rule.settings["least_aspect"] = adjustment == "original" ? 1.0 : 0.0;
  }
}

void RequireBiasCorrection(Config& c, Spec& /*rule*/) {
  if (!c.Flag("correct_bias")) Refuse(Unsupported("'correct_bias' is off, which cannot be resumed exactly."));
}

// As the Trainer sets Adafactor up.
void RequireAbsoluteRate(Config& c, Spec& /*rule*/) {
  c.RequireOff({"beta1", "relative_step", "scale_parameter", "warmup_init"});
}

void RequirePlainAdam(Config& c, Spec& /*rule*/) { c.RequireOff({"alpha", "t_alpha", "t_beta3"}); }

void IgnoreEpsilon(Config& c, Spec& /*rule*/) { c.Ignore({"eps"}); }

// Its state in the group becomes slots.
void IgnoreGroupState(Config& c, Spec& /*rule*/) {
  c.Ignore({"k", "train_mode", "weight_sum", "lr_max", "scheduled_lr"});
}

Spec WithMoments(const char* kind, const char* epsilon_at, std::map<std::string, Setting, std::less<>> more = {}) {
  more.insert({{"epsilon_at", epsilon_at}, {"double_scalars", true}});
  return {kind, more};
}

std::vector<OptimizerClass> MakeClasses() {
  const auto lr = [](double rate) { return Argument{"lr", "", rate}; };
  const Argument beta1{"betas[0]", "beta1", 0.9};
  const Argument beta2{"betas[1]", "beta2", 0.999};
  const Argument eps{"eps", "epsilon", 1e-8};
  const Argument decay{"weight_decay", "", 0};
  const Argument coupled{"decoupled_weight_decay", "", false};
  const Argument amsgrad{"amsgrad", "amsgrad", false};
  const Argument momentum{"momentum", "momentum", 0, kOffAtZero};
  const Argument initial_rate{"lr", "initial_rate", 1e-2};
  const std::map<std::string, std::string> buffer = {{"momentum", "momentum_buffer"}};
  const std::map<std::string, std::string> moments = {
      {"m", "exp_avg"}, {"v", "exp_avg_sq"}, {"v_max", "max_exp_avg_sq"}, {"momentum_product", "mu_product"}};
  const std::string radam = "radam: torch's threshold is 5, and it has no amsgrad";
  const std::map<std::string, std::string> of_bitsandbytes = {{"m", "state1"}, {"v", "state2"}};
  const std::map<std::string, std::string> free_slots = {
      {"z", "z"}, {"v", "exp_avg_sq"}, {"largest_rate", "largest_rate"}, {"mean_count", "mean_count"}};
  const Argument own_decay{"weight_decay", "weight_decay", 0, kOffAtZero};
  const Argument warmup{"warmup_steps", "warmup_steps", 0, kOffAtZero};
  const Argument count_power{"r", "count_power", 0};
  const Argument rate_power{"weight_lr_power", "rate_power", 2};
  // clang-format off
  return {
      {{"Muon", {"muon", {{"averaged", true}, {"bfloat16", true}}},
        {lr(1e-3), {"weight_decay", "", 0.1}, {"momentum", "momentum", 0.95}, {"nesterov", "nesterov", true},
         {"ns_coefficients[0]", "a", 3.4445}, {"ns_coefficients[1]", "b", -4.775}, {"ns_coefficients[2]", "c", 2.0315},
         {"eps", "epsilon", 1e-7}, {"ns_steps", "iterations", 5}, {"adjust_lr_fn", ""}},
        buffer}, {"ns_coefficients"}, "rate_scaled", /*converts=*/false, MuonAdjustment},
      {{"SGD", {"momentum"},
        {lr(1e-3), momentum, {"dampening", "dampening", 0, kOffAtZero}, decay, {"nesterov", "nesterov", false}},
        buffer}, {"dampening"}},
      {{"Adam", WithMoments("adam", "corrected"), {lr(1e-3), beta1, beta2, eps, decay, amsgrad, coupled},
        moments}, {"amsgrad"}},
      {{"AdamW", WithMoments("adam", "corrected"),
        {lr(1e-3), beta1, beta2, eps, {"weight_decay", "", 0.01}, amsgrad, {"decoupled_weight_decay", "", true}},
        moments}, {"amsgrad"}},
      {{"NAdam", WithMoments("nadam", "corrected"),
        {lr(2e-3), beta1, beta2, eps, decay, {"momentum_decay", "momentum_decay", 4e-3}, coupled},
        moments}, {"momentum_decay"}},
      {{"RAdam", WithMoments("radam", "raw", {{"threshold", 5.0}}), {lr(1e-3), beta1, beta2, eps, decay, coupled},
        moments, {}, {{"threshold", radam}, {"amsgrad", radam}}}, {"betas", "decoupled_weight_decay", "foreach"}},
      {{"Adamax", WithMoments("adamax", "max"), {lr(2e-3), beta1, beta2, eps, decay},
        {{"m", "exp_avg"}, {"u", "exp_inf"}}}, {"exp_inf"}},
      {{"Adagrad", {"adagrad", {{"epsilon_at", "outside"}}},
        {lr(1e-2), {"lr_decay", "rate_decay", 0, kOffAtZero | kOptional}, {"eps", "epsilon", 1e-10}, decay,
         {"initial_accumulator_value", "initial_accumulator", 0}},
        {{"accumulator", "sum"}}, {MoveEpsilonIntoAccumulator}}, {"lr_decay"}},
      {{"Adadelta", {"adadelta"}, {lr(1), {"rho", "rho", 0.9}, {"eps", "epsilon", 1e-6}, decay},
        {{"v", "square_avg"}, {"delta", "acc_delta"}}}, {"rho", "eps"}},
      {{"RMSprop", {"rmsprop", {{"epsilon_at", "outside"}}},
        {lr(1e-2), momentum, {"alpha", "rho", 0.99}, eps, {"centered", "centered", false}, decay},
        {{"v", "square_avg"}, {"momentum", "momentum_buffer"}, {"mean", "grad_avg"}}}, {"centered"}},
      {{"Adafactor", {"adafactor", {{"epsilon_at", "floor"}}},
        {lr(1e-2), {"beta2_decay", "beta2_decay", -0.8}, {"eps[0]", "epsilon1", {}, kOptional},
         {"eps[1]", "epsilon2", 1e-3}, {"d", "clip_threshold", 1.0}, {"weight_decay", "weight_decay", 0, kOffAtZero}},
        {{"row", "row_var"}, {"column", "col_var"}, {"v", "variance"}}, {nullptr, DefaultFloor},
        {{"epsilon_at", kAdafactorCaveat}}}, {"beta2_decay"}, ""},
      {{"ASGD", {"averaged_sgd"},
        {initial_rate, {"lambd", "lambda", 1e-4}, {"alpha", "power", 0.75}, {"t0", "start", 1e6}, decay},
        {{"mean_weight", "ax"}, {"eta", "eta"}, {"mu", "mu"}}}, {"lambd"}, "coupled", /*converts=*/false},
      {{"Rprop", {"rprop"},
        {initial_rate, {"etas[0]", "shrink", 0.5}, {"etas[1]", "grow", 1.2}, {"step_sizes[0]", "min", 1e-6},
         {"step_sizes[1]", "max", 50}},
        {{"previous", "prev"}, {"step_size", "step_size"}}}, {"etas"}, "", /*converts=*/false},
      {{"AdamW", WithMoments("adam", "raw"),
        {lr(1e-3), beta1, beta2, {"eps", "epsilon", 1e-6}, {"weight_decay", "decay_after", 0, kOffAtZero},
         {"correct_bias", "", true}},
        moments}, {"correct_bias"}, "", /*converts=*/false, RequireBiasCorrection, "transformers"},
      {{"Adafactor", {"adafactor", {{"absolute_rate", true}}},
        {lr(1e-3), {"eps[0]", "epsilon1", 1e-30}, {"eps[1]", "", 1e-3}, {"clip_threshold", "clip_threshold", 1.0},
         {"decay_rate", "beta2_decay", -0.8}, decay},
        {{"row", "exp_avg_sq_row"}, {"column", "exp_avg_sq_col"}, {"v", "exp_avg_sq"}}},
        {"decay_rate", "relative_step"}, "rate_scaled", /*converts=*/false, RequireAbsoluteRate, "transformers"},
      // Its kernel for CUDA decays after the update, and its others before.
      {{"AdamW", WithMoments("adam", "corrected"),
        {lr(1e-3), beta1, beta2, eps, {"weight_decay", "decay_after", 0, kOffAtZero}},
        of_bitsandbytes}, {"state1", "state2"}, "", /*converts=*/false, RequirePlainAdam, "bitsandbytes.cuda"},
      {{"AdamW", WithMoments("adam", "corrected"), {lr(1e-3), beta1, beta2, eps, decay},
        of_bitsandbytes}, {"state1", "state2"}, "rate_scaled", /*converts=*/false, RequirePlainAdam, "bitsandbytes.cpu"},
      {{"Lion", {"lion"}, {lr(1e-4), beta1, {"betas[1]", "beta2", 0.99}, decay},
        {{"momentum", "state1"}}}, {kOnlyByName}, "rate_scaled", /*converts=*/false, IgnoreEpsilon, "bitsandbytes.optim"},
      {{"RMSprop", {"rmsprop", {{"epsilon_at", "outside"}}}, {lr(1e-2), {"betas[0]", "rho", 0.99}, {"betas[1]", "", 0}, eps, decay},
        {{"v", "state1"}}}, {kOnlyByName}, "coupled", /*converts=*/false, nullptr, "bitsandbytes.optim"},
      {{"RAdamScheduleFree", {"schedule_free", {{"scaling", "radam"}}},
        {lr(2.5e-3), beta1, beta2, eps, own_decay, count_power, rate_power, {"silent_sgd_phase", "silent_start", true}},
        free_slots}, {"weight_sum", "silent_sgd_phase"}, "", /*converts=*/false, IgnoreGroupState, "schedulefree"},
      {{"AdamWScheduleFree", {"schedule_free"},
        {lr(2.5e-3), beta1, beta2, eps, own_decay, warmup, count_power, rate_power},
        free_slots}, {"weight_sum", "betas"}, "", /*converts=*/false, IgnoreGroupState, "schedulefree"},
      {{"SGDScheduleFree", {"schedule_free", {{"scaling", "none"}}},
        {lr(1), {"momentum", "beta1", 0.9}, own_decay, warmup, count_power, rate_power},
        free_slots}, {"weight_sum", "momentum"}, "", /*converts=*/false, IgnoreGroupState, "schedulefree"},
      {{"RMSpropTFLike", {"rmsprop", {{"epsilon_at", "inside"}}},
        {lr(1e-2), momentum, {"alpha", "rho", 0.99}, eps, {"centered", "centered", false}, decay},
        {{"v", "square_avg"}, {"momentum", "momentum_buffer"}, {"mean", "grad_avg"}}},
        {kOnlyByName}, "coupled", /*converts=*/false, nullptr, "stable_baselines3"},
      {{"SparseAdam", WithMoments("adam", "raw"), {lr(1e-3), beta1, beta2, eps},
        moments}, {"betas", "eps", "maximize"}, "", /*converts=*/false},
  };
  // clang-format on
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
        (dot == std::string_view::npos ? type.module == "torch.optim" : name.starts_with(type.module)))
      return &type;
  }
  return nullptr;
}

const OptimizerClass* ClassCalled(std::string_view name, const std::set<std::string>& slots) {
  const std::vector<std::string> words = absl::StrSplit(absl::AsciiStrToLower(name), absl::ByAnyChar("._"));
  for (const OptimizerClass& type : OptimizerClasses()) {
    const auto keeps = [&](const std::string& slot) {
      return slot == "step" || std::ranges::count(type.slots | std::views::values, slot) > 0;
    };
    if (std::ranges::count(words, absl::AsciiStrToLower(type.name)) > 0 && std::ranges::all_of(slots, keeps))
      return &type;
  }
  return nullptr;
}

const OptimizerClass& RecognizeOptimizer(const Json& groups, const std::set<std::string>& slots) {
  const Json& first = groups.at(0);
  if (first.contains("history_size"))
    Refuse(
        Unsupported("LBFGS evaluates the loss several times in a step, which a run cannot. Start a new optimizer with "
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
  Json complete = type.Defaults();
  complete.update(options);
  return complete;
}

std::vector<std::string> OwnSettingsAmong(const OptimizerClass& type, const Json& options) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : options.items()) {
    if (!FindDeclared(type.fixed.kind, key) || type.FindArgument(key)) continue;
    keys.push_back(key);
    const auto argument = std::ranges::find(type.arguments, key, &Argument::ours);
    const std::string_view theirs = argument == type.arguments.end() ? "" : argument->theirs;
    if (const std::string option(theirs.substr(0, theirs.find('['))); options.contains(option))
      Refuse(Invalid("'", key, "' and '", option, "' set the same. Give only one."));
  }
  return keys;
}

Group ReadGroup(const OptimizerClass& type, Config& options) {
  options.Ignore({"foreach", "fused", "capturable", "differentiable"});
  Spec rule = type.Read(options);
  if (type.read_rest) type.read_rest(options, rule);
  Group group{.rule = rule, .rate = {options.Number("lr")}, .maximize = options.Flag("maximize")};
  const bool decoupled = options.Flag("decoupled_weight_decay");
  if (type.name == "AdamW" && type.decay == "coupled" && !decoupled)
    Refuse(Invalid("its weight decay is not decoupled, so it is Adam and not AdamW."));
  if (const double amount = type.decay.empty() ? 0 : options.Number("weight_decay"); amount != 0) {
    group.decay = {decoupled ? "rate_scaled" : std::string(type.decay), {amount}};
  }
  return group;
}

const std::vector<StockClass>& ClippingFunctions() {
  static const std::vector<StockClass> functions = {{"clip_grad_value_", {"clip_value"}, {{"clip_value", "limit"}}},
                                                    {"clip_grad_norm_",
                                                     {"clip_global_norm", {{"epsilon", 1e-6}}},
                                                     {{"max_norm", "limit"}},
                                                     {},
                                                     {},
                                                     {{"epsilon", "global_clipnorm: torch adds 1e-6 to the norm"}}}};
  return functions;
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
