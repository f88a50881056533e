#include "converters/keras/optimizer/classes.h"

#include <algorithm>

#include "base/limits.h"

namespace onnx_resume::keras {
namespace {

using enum Generation;
using enum Argument::Trait;
using O = KerasOptimizer&;

void DecayBy(const char* kind, Config& config, O o, std::optional<double> fallback = 0) {
  const Scheduled amount = ReadScheduled(config, "weight_decay", fallback);
  if (amount != Scheduled{}) o.group.decay = {kind, amount};
}

void AdamW(Config& config, O o) { DecayBy("rate_scaled", config, o, 0.004); }

void Muon(Config& config, O o) {
  if (config.Mentions("muon_a") && !config.Mentions("rms_rate")) {
    Refuse(Unsupported("Muon from before Keras 3.13 has a different formula, which is not supported."));
  }
  if (o.group.rule.Integer("iterations") > limits::kMuonIterations)
    Refuse(Invalid("'ns_steps' is above the limit of ", limits::kMuonIterations, "."));
  DecayBy("rate_scaled", config, o, config.Mentions("weight_decay") ? 0 : 0.004);

  Group& adam = o.other_group.emplace("", Spec{"adam"}, o.group.rate);
  adam.rule.settings = {{"beta1", config.Number("adam_beta_1", 0.9)},
                        {"beta2", config.Number("adam_beta_2", 0.999)},
                        {"epsilon", config.Number("epsilon", 1e-7)},
                        {"epsilon_at", "raw"}};
  if (const double ratio = config.Number("adam_lr_ratio", 1); ratio != 1) adam.rule.settings["rate_scale"] = ratio;
  if (const double decay = config.Number("adam_weight_decay", config.Mentions("adam_weight_decay") ? 0 : 0.004);
      decay != 0) {
    adam.decay = {"rate_scaled", {decay}};
  }
  o.in_other_group = config.Texts("exclude_layers");
  if (config.Flag("exclude_embeddings", true)) o.in_other_group.emplace_back("[Ee][Mm][Bb][Ee][Dd][Dd][Ii][Nn][Gg]");
}

void AddonsDecay(Config& config, O o) {
  DecayBy("plain", config, o, std::nullopt);
  o.without_decay = config.Texts("exclude_from_weight_decay");
}

void AddonsLamb(Config& config, O o) {
  config.Rename("weight_decay_rate", "weight_decay");
  if (const double decay = config.Number("weight_decay", 0); decay != 0) o.group.rule.settings["weight_decay"] = decay;
  o.without_decay = config.Texts("exclude_from_weight_decay");
  o.without_trust_ratio = config.Texts("exclude_from_layer_adaptation");
  if (o.without_trust_ratio.empty()) o.without_trust_ratio = o.without_decay;
}

void RectifiedAdam(Config& config, O o) {
  DecayBy("rate_scaled", config, o);
  const Spec warmup{"warmup_linear",
                    {{"steps", config.Number("total_steps", 0)},
                     {"warmup_share", config.Number("warmup_proportion", 0.1)},
                     {"end", config.Number("min_lr", 0)}}};
  if (warmup.Number("steps") > 0) o.group.rate.schedules.push_back(warmup);
}

// With momentum the legacy class calls a fused kernel, which has epsilon under the root.
void PlaceLegacyEpsilon(Spec& spec, double& /*rate*/) {
  spec.settings["epsilon_at"] = spec.Has("momentum") ? "inside" : "outside";
}

// The backend decides this, and not the config.
void LeaveOrderToBackend(Spec& spec, double& /*rate*/) { spec.settings.erase("x_from"); }

void DropUnusedWarmup(Spec& spec, double& /*rate*/) {
  if (!spec.Has("warmup_target")) spec.settings.erase("warmup_steps");
}

std::vector<OptimizerClass> MakeOptimizerClasses() {
  const std::vector all = {kStandalone, kLegacy, kKeras2, kKeras3};
  const std::vector old = {kStandalone, kLegacy};
  const std::vector modern = {kKeras2, kKeras3};
  const Argument beta1{"beta_1", "beta1", 0.9};
  const Argument beta2{"beta_2", "beta2", 0.999};
  const Argument epsilon{"epsilon", "epsilon", 1e-7};
  const Argument amsgrad{"amsgrad", "amsgrad", false};
  const Argument centered{"centered", "centered", false};
  const auto start = [](Json fallback) {
    return Argument{"initial_accumulator_value", "initial_accumulator", std::move(fallback)};
  };
  const std::pair<std::string, Setting> rate_first = {"rate_in_buffer", true};
  const Spec momentum{"momentum", {rate_first}};
  const Spec adam{"adam", {{"epsilon_at", "raw"}}};
  const Spec old_adagrad{"adagrad", {{"epsilon_at", "outside"}}};
  const Spec rmsprop{"rmsprop", {rate_first, {"epsilon_at", "inside"}}};
  const Spec lamb{"lamb", {{"trust_ratio", true}}};
  const std::vector<Argument> sgd = {{"momentum", "momentum", 0, kOffAtZero}, {"nesterov", "nesterov", false}};
  const std::vector<Argument> rms = {
      {"rho", "rho", 0.9}, epsilon, {"momentum", "momentum", 0, kOffUnlessPositive}, centered};
  const std::vector<Argument> lion = {beta1, {"beta_2", "beta2", 0.99}};
  const std::vector<Argument> ftrl = {{"learning_rate_power", "rate_power", -0.5},
                                      start(0.1),
                                      {"l1_regularization_strength", "l1", 0},
                                      {"l2_regularization_strength", "l2", 0},
                                      {"l2_shrinkage_regularization_strength", "l2_shrinkage", 0},
                                      {"beta", "beta", 0}};
  const std::map<std::string, std::string> vhat = {{"v_max", "vhat"}};
  const std::map<std::string, std::string> rms_slots = {{"v", "rms"}, {"mean", "mg"}};
  // clang-format off
  return {
      {{"SGD", momentum, sgd}, all, 0.01},
      {{"Adam", adam, {beta1, beta2, epsilon, amsgrad}, vhat}, all},
      {{"AdamW", adam, {beta1, beta2, epsilon, amsgrad}}, modern, 1e-3, AdamW},
      {{"Adagrad", old_adagrad, {epsilon, start(0)}}, {kStandalone}},
      {{"Adagrad", old_adagrad, {epsilon, start(0.1)}, {}, {MoveEpsilonIntoAccumulator}}, {kLegacy}},
      {{"Adagrad", {"adagrad", {{"epsilon_at", "inside"}}}, {epsilon, start(0.1)}}, modern},
      {{"Adadelta", {"adadelta"}, {{"rho", "rho", 0.95}, epsilon}, {{"v", "accum_grad"}, {"delta", "accum_var"}}}, all},
      {{"Adamax", {"adamax"}, {beta1, beta2, epsilon}, {{"u", "v"}}}, all},
      // These keep their momentum schedule under `decay`, which from_config overwrites with `schedule_decay`.
      {{"Nadam", {"nadam"},
        {beta1, beta2, epsilon, {"decay", "momentum_decay", 0.004},
         {"schedule_decay", "momentum_decay", {}, kOptional}}},
        old},
      {{"Nadam", {"nadam", {{"momentum_decay", 1.0}}}, {beta1, beta2, epsilon}}, modern},
      {{"RMSprop", rmsprop, rms, rms_slots, {nullptr, PlaceLegacyEpsilon}}, old},
      {{"RMSprop", rmsprop, rms, rms_slots}, modern},
      {{"Ftrl", {"ftrl"}, ftrl}, {kLegacy, kKeras2, kKeras3}},
      // The rate is capped whatever relative_step says.
      {{"Adafactor", {"adafactor"},
        {{"beta_2_decay", "beta2_decay", -0.8}, {"epsilon_1", "epsilon1", 1e-30}, {"epsilon_2", "epsilon2", 1e-3},
         {"clip_threshold", "clip_threshold", 1}},
        {}, {}, {{"epsilon_at", kAdafactorCaveat}}}, modern, 1e-3,
        [](Config& config, O) { config.Ignore({"relative_step"}); }},
      {{"Lion", {"lion"}, lion}, {kKeras2}, 1e-4},
      {{"Lion", {"lion"}, lion}, {kKeras3}},
      {{"Lamb", lamb, {beta1, beta2, epsilon},
        {}, {}, {{"weight_decay", "weight_decay: the source has it inside the trust ratio, and $0 applies it before"}}},
        {kKeras3}},
      {{"Muon", {"muon"},
        {{"momentum", "momentum", 0.95}, {"muon_a", "a", 3.4445}, {"muon_b", "b", -4.775}, {"muon_c", "c", 2.0315},
         {"nesterov", "nesterov", true}, {"ns_steps", "iterations", 5}, {"rms_rate", "rms_rate", 0.2, kOptional}}},
        {kKeras3}, 1e-3, Muon},
      {{"ScheduleFreeAdamW", {"schedule_free_adam"},
        {beta1, beta2, {"epsilon", "epsilon", 1e-8},
         {"warmup_steps", "warmup_steps", 0, kOffUnlessPositive | kOptional | kWhole}},
        {}, {LeaveOrderToBackend}}, {kKeras3}, 0.0025},
      {{"SGDW", momentum, sgd}, {kLegacy}, 1e-3, AddonsDecay, /*addons=*/true},
      {{"AdamW", adam, {beta1, beta2, epsilon, amsgrad}, vhat}, {kLegacy}, 1e-3, AddonsDecay, /*addons=*/true},
      {{"LAMB", lamb, {beta1, beta2, {"epsilon", "epsilon", 1e-6}}}, {kLegacy}, 1e-3, AddonsLamb, /*addons=*/true},
      {{"RectifiedAdam", {"radam"}, {beta1, beta2, epsilon, amsgrad, {"sma_threshold", "threshold", 5}},
        vhat}, {kLegacy}, 1e-3, RectifiedAdam, /*addons=*/true},
      // TensorFlow 1's, by the names of their attributes.
      {{"GradientDescentOptimizer", {"sgd"}}, {kLegacy}, 0},
      {{"MomentumOptimizer", {"momentum"}, {{"momentum", "momentum"}, {"use_nesterov", "nesterov", false}}},
        {kLegacy}, 0},
      {{"AdamOptimizer", adam, {{"beta1", "beta1"}, {"beta2", "beta2"}, {"epsilon", "epsilon"}, amsgrad}},
        {kLegacy}, 0},
      {{"AdagradOptimizer", {"adagrad", {{"epsilon", 0.0}, {"epsilon_at", "outside"}}}, {start({})}}, {kLegacy}, 0},
      {{"AdadeltaOptimizer", {"adadelta"}, {{"rho", "rho"}, {"epsilon", "epsilon"}},
        {{"v", "accum"}, {"delta", "accum_update"}}}, {kLegacy}, 0},
      {{"RMSPropOptimizer", rmsprop, {{"decay", "rho"}, {"momentum", "momentum"}, {"epsilon", "epsilon"}, centered},
        rms_slots}, {kLegacy}, 0},
      {{"FtrlOptimizer", {"ftrl"}, ftrl, {{"accumulator", "accum"}}}, {kLegacy}, 0},
  };
  // clang-format on
}

}  // namespace

bool OptimizerClass::In(Generation generation) const { return std::ranges::count(generations, generation) > 0; }

const std::vector<OptimizerClass>& OptimizerClasses() {
  static const std::vector<OptimizerClass> classes = MakeOptimizerClasses();
  return classes;
}

const std::vector<StockClass>& ScheduleClasses() {
  static const Argument rate{"initial_learning_rate", Argument::kRate};
  static const Argument steps{"decay_steps", "steps", {}, kWhole};
  static const Argument alpha{"alpha", "alpha", 0};
  static const std::vector<Argument> periods = {
      rate, steps, {"decay_rate", "factor"}, {"staircase", "staircase", false}};
  // clang-format off
  static const std::vector<StockClass> classes = {
      {"ExponentialDecay", {"exponential"}, periods, {}, {LeaveRoundingToCompiler}},
      {"InverseTimeDecay", {"inverse_time"}, periods, {}, {LeaveRoundingToCompiler}},
      {"PiecewiseConstantDecay", {"piecewise"}, {{"boundaries", "boundaries", {}, kWhole}, {"values", "values"}},
       {}, {PrependRate, TakeRateFromValues}},
      {"PolynomialDecay", {"polynomial"},
       {rate, steps, {"end_learning_rate", "end", 1e-4}, {"power", "power", 1}, {"cycle", "cycle", false}}},
      {"CosineDecay", {"cosine"},
       {rate, steps, alpha, {"warmup_target", "warmup_target", {}, kOptional},
        {"warmup_steps", "warmup_steps", 0, kOptional | kWhole}},
       {}, {nullptr, DropUnusedWarmup}},
      {"CosineDecayRestarts", {"cosine_restarts"},
       {rate, {"first_decay_steps", "steps", {}, kWhole}, {"t_mul", "period_factor", 2}, {"m_mul", "peak_factor", 1},
        alpha}},
  };
  // clang-format on
  return classes;
}

std::vector<StockClass> StepOptions(Generation generation) {
  std::vector<StockClass> options = {{"clipvalue", {"clip_value"}, {{"clipvalue", "limit"}}},
                                     {"clipnorm", {"clip_norm"}, {{"clipnorm", "limit"}}},
                                     {"global_clipnorm", {"clip_global_norm"}, {{"global_clipnorm", "limit"}}}};
  if (generation <= kLegacy) return options;
  const std::string start = "ema: the source and $0 start the average from different weights";
  options.push_back({"use_ema",
                     {"ema", {{"restart_at_first_update", generation == kKeras3}}},
                     {{"ema_momentum", "momentum", 0.99}, {"ema_overwrite_frequency", "overwrite_every", 0}},
                     {},
                     {},
                     {{"restart_at_first_update", start}, {"start_step", start}, {"ramp", start}}});
  if (generation == kKeras3)
    options.push_back({"gradient_accumulation_steps", {"accumulate"}, {{"gradient_accumulation_steps", "batches"}}});
  return options;
}

Scheduled ReadScheduled(Config& config, const char* key, std::optional<double> fallback) {
  const Json& given = config.Get(key);
  if (!given.is_object()) return {config.Number(key, fallback)};
  const std::string name = TextMember(given, "class_name");
  if (name == absl::StrCat(kOwnPackage, "Table")) {  // A live schedule's values from `start` on.
    Config table(Member(given, "config"));
    return {1,
            {{"table", {{"start", table.Int("start")}, {"values", table.Numbers("values")}}}},
            table.Has("steps") ? std::optional(table.Int("start") + table.Int("steps")) : std::nullopt};
  }
  const StockClass* type = IsBuiltIn(given) ? FindEntry(ScheduleClasses(), name) : nullptr;
  if (!type) {
    Refuse(
        Unsupported("the schedule '", name,
                    "' is custom code: the file holds its arguments but not its formula. Give the optimizer's config "
                    "with --optimizer FILE.json, with a built-in schedule or a constant learning rate in its place."));
  }
  return At(name, [&] {
    Config settings(Member(given, "config"));
    settings.Ignore({"name"});
    Scheduled scheduled;
    if (scheduled.schedules.emplace_back(type->Read(settings, &scheduled.base)).NumberOr("steps", 1) <= 0)
      Refuse(Invalid("'", type->arguments[1].theirs, "' must be positive."));
    settings.Finish();
    return scheduled;
  });
}

}  // namespace onnx_resume::keras
