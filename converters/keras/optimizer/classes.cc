#include "converters/keras/optimizer/classes.h"

#include <algorithm>

#include "base/limits.h"

namespace onnx_resume::keras {
namespace {

using enum Generation;
using O = KerasOptimizer&;

bool IsOld(O o) { return o.generation <= kLegacy; }

void DecayBy(const char* kind, Config& config, O o, std::optional<double> fallback = 0) {
  const Scheduled amount = ReadScheduled(config, "weight_decay", fallback);
  if (amount != Scheduled{}) o.group.decay = {kind, amount};
}

void Sgd(Config& config, O o) {
  const double momentum = config.Number("momentum", 0);
  const bool nesterov = config.Flag("nesterov");
  if (momentum != 0)
    o.group.rule = {"momentum", {{"momentum", momentum}, {"nesterov", nesterov}, {"rate_in_buffer", true}}};
}

void Adam(Config& config, O o) {
  o.group.rule.settings["epsilon_at"] = "raw";
  o.group.rule.settings["amsgrad"] = config.Flag("amsgrad");
}

void AdamW(Config& config, O o) {
  Adam(config, o);
  DecayBy("rate_scaled", config, o, 0.004);
}

void Adagrad(Config& config, O o) {
  o.group.rule.settings["epsilon_at"] = IsOld(o) ? "outside" : "inside";
  o.group.rule.settings["initial_accumulator"] =
      config.Number("initial_accumulator_value", o.generation == kStandalone ? 0 : 0.1);
}

void RmsProp(Config& config, O o) {
  auto& settings = o.group.rule.settings;
  const double momentum = config.Number("momentum", 0);
  if (momentum > 0) settings["momentum"] = momentum;
  settings["centered"] = config.Flag("centered");
  settings["rate_in_buffer"] = true;
  // With momentum the legacy class calls a fused kernel, which has epsilon under the root.
  settings["epsilon_at"] = IsOld(o) && momentum == 0 ? "outside" : "inside";
}

// The older classes keep their momentum schedule under `decay`.
void Nadam(Config& config, O o) {
  const double in_decay = IsOld(o) ? config.Number("decay", 0.004) : 1;
  o.group.rule.settings["momentum_decay"] = IsOld(o) ? config.Number("schedule_decay", in_decay) : 1.0;
  if (IsOld(o)) config.Set("decay", nullptr);
}

void Muon(Config& config, O o) {
  if (config.Mentions("muon_a") && !config.Mentions("rms_rate")) {
    Refuse(Unsupported("Muon from before Keras 3.13 has another formula, which we do not have."));
  }
  auto& settings = o.group.rule.settings;
  settings["nesterov"] = config.Flag("nesterov", true);
  settings["iterations"] = config.Int("ns_steps", 5);
  if (o.group.rule.Integer("iterations") > limits::kMuonIterations)
    Refuse(Invalid("'ns_steps' is above our limit of ", limits::kMuonIterations, "."));
  if (config.Has("rms_rate") || !config.Mentions("rms_rate")) settings["rms_rate"] = config.Number("rms_rate", 0.2);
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

void ScheduleFree(Config& config, O o) {
  if (const double warmup = config.Number("warmup_steps", 0); warmup > 0)
    o.group.rule.settings["warmup_steps"] = warmup;
}

void AddonsDecay(Config& config, O o) {
  DecayBy("plain", config, o, std::nullopt);
  o.without_decay = config.Texts("exclude_from_weight_decay");
}

void AddonsLamb(Config& config, O o) {
  config.Rename("weight_decay_rate", "weight_decay");
  if (const double decay = config.Number("weight_decay", 0); decay != 0) o.group.rule.settings["weight_decay"] = decay;
  o.group.rule.settings["trust_ratio"] = true;
  o.without_decay = config.Texts("exclude_from_weight_decay");
  o.without_trust_ratio = config.Texts("exclude_from_layer_adaptation");
  if (o.without_trust_ratio.empty()) o.without_trust_ratio = o.without_decay;
}

void RectifiedAdam(Config& config, O o) {
  o.group.rule.settings["amsgrad"] = config.Flag("amsgrad");
  DecayBy("rate_scaled", config, o);
  const Spec warmup{"warmup_linear",
                    {{"steps", config.Number("total_steps", 0)},
                     {"warmup_share", config.Number("warmup_proportion", 0.1)},
                     {"end", config.Number("min_lr", 0)}}};
  if (warmup.Number("steps") > 0) o.group.rate.schedules.push_back(warmup);
}

std::vector<Field> FtrlFields() {
  return {{"learning_rate_power", "rate_power", -0.5},
          {"initial_accumulator_value", "initial_accumulator", 0.1},
          {"l1_regularization_strength", "l1", 0},
          {"l2_regularization_strength", "l2", 0},
          {"l2_shrinkage_regularization_strength", "l2_shrinkage", 0},
          {"beta", "beta", 0}};
}

// TensorFlow 1's, by the names of their attributes.
std::vector<OptimizerClass> FirstVersionClasses() {
  const std::vector legacy = {kLegacy};
  return {
      {"GradientDescentOptimizer", "sgd", legacy, 0, {}},
      {"MomentumOptimizer",
       "momentum",
       legacy,
       0,
       {{"momentum", "momentum"}},
       [](Config& c, O o) { o.group.rule.settings["nesterov"] = c.Flag("use_nesterov"); }},
      {"AdamOptimizer", "adam", legacy, 0, {{"beta1", "beta1"}, {"beta2", "beta2"}, {"epsilon", "epsilon"}}, Adam},
      {"AdagradOptimizer",
       "adagrad",
       legacy,
       0,
       {{"initial_accumulator_value", "initial_accumulator"}},
       [](Config&, O o) { o.group.rule.settings.insert({{"epsilon", 0.0}, {"epsilon_at", "outside"}}); }},
      {"AdadeltaOptimizer",
       "adadelta",
       legacy,
       0,
       {{"rho", "rho"}, {"epsilon", "epsilon"}},
       nullptr,
       {{"v", "accum"}, {"delta", "accum_update"}}},
      {"RMSPropOptimizer",
       "rmsprop",
       legacy,
       0,
       {{"decay", "rho"}, {"momentum", "momentum"}, {"epsilon", "epsilon"}},
       [](Config& c, O o) {
         o.group.rule.settings.insert(
             {{"centered", c.Flag("centered")}, {"rate_in_buffer", true}, {"epsilon_at", "inside"}});
         c.Set("decay", nullptr);
       },
       {{"v", "rms"}, {"mean", "mg"}}},
      {"FtrlOptimizer", "ftrl", legacy, 0, FtrlFields(), nullptr, {{"accumulator", "accum"}}},
  };
}

std::vector<Field> Moments(double epsilon = 1e-7) {
  return {{"beta_1", "beta1", 0.9}, {"beta_2", "beta2", 0.999}, {"epsilon", "epsilon", epsilon}};
}

std::vector<OptimizerClass> MakeOptimizerClasses() {
  const std::vector all = {kStandalone, kLegacy, kKeras2, kKeras3};
  const std::vector modern = {kKeras2, kKeras3};
  const std::map<std::string, std::string> vhat = {{"v_max", "vhat"}};
  std::vector<Field> rectified = Moments();
  rectified.push_back({"sma_threshold", "threshold", 5});
  return {
      {"SGD", "sgd", all, 0.01, {}, Sgd},
      {"Adam", "adam", all, 1e-3, Moments(), Adam, vhat},
      {"AdamW", "adam", modern, 1e-3, Moments(), AdamW},
      {"Adagrad", "adagrad", all, 1e-3, {{"epsilon", "epsilon", 1e-7}}, Adagrad},
      {"Adadelta",
       "adadelta",
       all,
       1e-3,
       {{"rho", "rho", 0.95}, {"epsilon", "epsilon", 1e-7}},
       nullptr,
       {{"v", "accum_grad"}, {"delta", "accum_var"}}},
      {"Adamax", "adamax", all, 1e-3, Moments(), nullptr, {{"u", "v"}}},
      {"Nadam", "nadam", all, 1e-3, Moments(), Nadam},
      {"RMSprop",
       "rmsprop",
       all,
       1e-3,
       {{"rho", "rho", 0.9}, {"epsilon", "epsilon", 1e-7}},
       RmsProp,
       {{"v", "rms"}, {"mean", "mg"}}},
      {"Ftrl", "ftrl", {kLegacy, kKeras2, kKeras3}, 1e-3, FtrlFields()},
      // The rate is capped whatever relative_step says.
      {"Adafactor",
       "adafactor",
       modern,
       1e-3,
       {{"beta_2_decay", "beta2_decay", -0.8},
        {"epsilon_1", "epsilon1", 1e-30},
        {"epsilon_2", "epsilon2", 1e-3},
        {"clip_threshold", "clip_threshold", 1}},
       [](Config& config, O) { config.Ignore({"relative_step"}); }},
      {"Lion", "lion", modern, 1e-3, {{"beta_1", "beta1", 0.9}, {"beta_2", "beta2", 0.99}}},
      {"Lamb", "lamb", {kKeras3}, 1e-3, Moments(), [](Config&, O o) { o.group.rule.settings["trust_ratio"] = true; }},
      {"Muon",
       "muon",
       {kKeras3},
       1e-3,
       {{"momentum", "momentum", 0.95}, {"muon_a", "a", 3.4445}, {"muon_b", "b", -4.775}, {"muon_c", "c", 2.0315}},
       Muon},
      {"ScheduleFreeAdamW", "schedule_free_adam", {kKeras3}, 0.0025, Moments(1e-8), ScheduleFree},
      {"SGDW",
       "sgd",
       {kLegacy},
       1e-3,
       {},
       [](Config& config, O o) {
         Sgd(config, o);
         AddonsDecay(config, o);
       },
       {},
       true},
      {"AdamW",
       "adam",
       {kLegacy},
       1e-3,
       Moments(),
       [](Config& config, O o) {
         Adam(config, o);
         AddonsDecay(config, o);
       },
       vhat,
       true},
      {"LAMB", "lamb", {kLegacy}, 1e-3, Moments(1e-6), AddonsLamb, {}, true},
      {"RectifiedAdam", "radam", {kLegacy}, 1e-3, rectified, RectifiedAdam, vhat, true},
  };
}

Scheduled ReadPiecewise(Config& config) {
  const std::vector<double> boundaries = config.Numbers("boundaries");
  const std::vector<double> values = config.Numbers("values");
  if (values.size() != boundaries.size() + 1 || !std::ranges::is_sorted(boundaries)) {
    Refuse(Invalid("it needs ascending boundaries, and one value more than boundaries."));
  }
  return {values[0],
          {{"piecewise", {{"boundaries", boundaries}, {"values", std::vector(values.begin() + 1, values.end())}}}}};
}

Scheduled ReadSchedule(const ScheduleClass& type, Config& config) {
  if (type.kind == "piecewise") return ReadPiecewise(config);
  Spec spec{std::string(type.kind)};
  for (const Field& field : type.fields) spec.settings[field.ours] = config.Number(field.keras, field.fallback);
  if (type.flag) spec.settings[type.flag] = config.Flag(type.flag);
  if (spec.Number("steps") <= 0) Refuse(Invalid("'", type.fields[0].keras, "' must be positive."));
  if (type.kind == "cosine") {
    const double warmup_steps = config.Number("warmup_steps", 0);
    if (config.Has("warmup_target"))
      spec.settings.insert({{"warmup_target", config.Number("warmup_target")}, {"warmup_steps", warmup_steps}});
  }
  return {config.Number("initial_learning_rate"), {spec}};
}

}  // namespace

bool OptimizerClass::In(Generation generation) const { return std::ranges::count(generations, generation) > 0; }

const std::vector<OptimizerClass>& OptimizerClasses() {
  static const std::vector<OptimizerClass> classes = [] {
    std::vector<OptimizerClass> all = MakeOptimizerClasses();
    std::ranges::move(FirstVersionClasses(), std::back_inserter(all));
    return all;
  }();
  return classes;
}

const std::vector<ScheduleClass>& ScheduleClasses() {
  static const std::vector<ScheduleClass> classes = {
      {"ExponentialDecay", "exponential", {{"decay_steps", "steps"}, {"decay_rate", "factor"}}, "staircase"},
      {"InverseTimeDecay", "inverse_time", {{"decay_steps", "steps"}, {"decay_rate", "factor"}}, "staircase"},
      {"PiecewiseConstantDecay", "piecewise", {}},
      {"PolynomialDecay",
       "polynomial",
       {{"decay_steps", "steps"}, {"end_learning_rate", "end", 1e-4}, {"power", "power", 1}},
       "cycle"},
      {"CosineDecay", "cosine", {{"decay_steps", "steps"}, {"alpha", "alpha", 0}}},
      {"CosineDecayRestarts",
       "cosine_restarts",
       {{"first_decay_steps", "steps"},
        {"t_mul", "period_factor", 2},
        {"m_mul", "peak_factor", 1},
        {"alpha", "alpha", 0}}},
  };
  return classes;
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
  const ScheduleClass* type = IsBuiltIn(given) ? FindEntry(ScheduleClasses(), name) : nullptr;
  if (!type) {
    Refuse(Unsupported("the schedule '", name,
                       "' is custom code: the file holds its arguments but not its formula. Give the optimizer's "
                       "config with --optimizer FILE.json, with a built-in schedule or a constant rate in its place."));
  }
  return At(name, [&] {
    Config settings(Member(given, "config"));
    settings.Ignore({"name"});
    const Scheduled scheduled = ReadSchedule(*type, settings);
    settings.Finish();
    return scheduled;
  });
}

}  // namespace onnx_resume::keras
