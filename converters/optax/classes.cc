#include "converters/optax/classes.h"

#include <cmath>

namespace onnx_resume::optax {
namespace {

// Nesterov's Adam is Nadam with a momentum schedule that is over at once.
constexpr double kAtOnce = 1e6;
void EndMomentumSchedule(Spec& spec, double& /*rate*/) {
  if (std::pow(0.96, spec.Number("momentum_decay")) < 1e-9) spec.settings["momentum_decay"] = kAtOnce;
}

void FlipAdafactorSigns(Spec& spec, double& /*rate*/) {
  spec.settings["beta2_decay"] = -spec.Number("beta2_decay");
  spec.settings["absolute_rate"] = !spec.Flag("absolute_rate");
}

// Optax counts the warm-up among the steps, and takes the last rate itself.
void ToWarmupCosine(Spec& spec, double& /*rate*/) {
  spec.settings["steps"] = spec.Number("warmup_steps") + spec.Number("steps");
  spec.settings["alpha"] = spec.Number("alpha") * spec.NumberOr("warmup_target", 0);
}
void FromWarmupCosine(Spec& spec, double& /*rate*/) {
  spec.settings["steps"] = spec.Number("steps") - spec.Number("warmup_steps");
  spec.settings["alpha"] = spec.Number("alpha") / spec.Number("warmup_target");
}

void ToJoined(Spec& spec, double& rate) {
  PrependRate(spec, rate);
  BoundariesToMilestones(spec);
}
void FromJoined(Spec& spec, double& rate) {
  TakeRateFromValues(spec, rate);
  for (double& milestone : std::get<std::vector<double>>(spec.settings["boundaries"])) milestone -= 1;
}

std::vector<Transformation> MakeTransformations() {
  const Argument b1{"b1", "beta1", 0.9};
  const Argument b2{"b2", "beta2", 0.999};
  const Argument eps{"eps", "epsilon", 1e-8};
  const std::vector<Argument> rms = {{"decay", "rho", 0.9}, eps, {"eps_in_sqrt", "epsilon_at", true}};
  const std::pair<std::string, Setting> corrected = {"epsilon_at", "corrected"};
  const std::map<std::string, std::string> moments = {{"m", "mu"}, {"v", "nu"}, {"v_max", "nu_max"}};
  const std::string amsgrad = "amsgrad: optax takes the maximum after bias correction, and only in Adam";
  // clang-format off
  return {
      {{"clip", {"clip_value"}, {{"max_delta", "limit"}}}},
      {{"clip_by_global_norm", {"clip_global_norm"}, {{"max_norm", "limit"}}}},
      {{"trace", {"momentum"}, {{"decay", "momentum", {}, Argument::kOffAtZero}, {"nesterov", "nesterov", false}}}},
      {{"scale_by_amsgrad", {"adam", {corrected, {"amsgrad", true}, {"amsgrad_of", "corrected"}}}, {b1, b2, eps},
        moments, {}, {{"amsgrad_of", amsgrad}}}},
      {{"scale_by_adam", {"nadam", {corrected, {"momentum_decay", kAtOnce}}}, {b1, b2, eps},
        moments, {EndMomentumSchedule}, {{"momentum_decay", "nadam: optax has no momentum schedule"}}}, "nesterov"},
      {{"scale_by_adam", {"adam", {corrected}}, {b1, b2, eps}, moments}},
      {{"scale_by_radam", {"radam", {corrected}}, {b1, b2, eps, {"threshold", "threshold", 5}},
        moments, {}, {{"amsgrad", amsgrad}}}},
      {{"scale_by_adamax", {"adamax", {{"epsilon_at", "max"}}}, {b1, b2, eps}, {{"m", "mu"}, {"u", "nu"}}}},
      {{"scale_by_rss", {"adagrad", {{"epsilon_at", "inside"}}},
        {{"initial_accumulator_value", "initial_accumulator", 0.1}, {"eps", "epsilon", 1e-7}},
        {{"accumulator", "sum_of_squares"}}}},
      {{"scale_by_stddev", {"rmsprop", {{"centered", true}}}, rms, {{"v", "nu"}, {"mean", "mu"}}}},
      {{"scale_by_rms", {"rmsprop", {{"centered", false}}}, rms, {{"v", "nu"}}}},
      {{"scale_by_adadelta", {"adadelta"}, {{"rho", "rho", 0.9}, {"eps", "epsilon", 1e-6}},
        {{"v", "e_g"}, {"delta", "e_x"}}}},
      {{"scale_by_lion", {"lion"}, {b1, {"b2", "beta2", 0.99}}, {{"momentum", "mu"}}}},
      {{"adafactor", {"adafactor", {{"epsilon2", 1e-3}, {"uncapped", true}, {"plain_decay", true}}},
        {{"decay_rate", "beta2_decay", 0.8}, {"eps", "epsilon1", 1e-30}, {"clipping_threshold", "clip_threshold", 1},
         {"multiply_by_parameter_scale", "absolute_rate", true}, {"min_dim_size_to_factor", "least_factored", 128},
         {"weight_decay_rate", "weight_decay", 0}},
        {{"row", "v_row"}, {"column", "v_col"}, {"v", "v"}}, {FlipAdafactorSigns, FlipAdafactorSigns}}},
  };
  // clang-format on
}

}  // namespace

const std::vector<Transformation>& Transformations() {
  static const std::vector<Transformation> transformations = MakeTransformations();
  return transformations;
}

const std::vector<StockClass>& ScheduleClasses() {
  static const Argument rate{"init_value", Argument::kRate};
  static const Argument steps{"transition_steps", "steps"};
  // clang-format off
  static const std::vector<StockClass> classes = {
      {"exponential_decay", {"exponential"}, {rate, steps, {"decay_rate", "factor"}, {"staircase", "staircase", false}},
       {}, {LeaveRoundingToCompiler}},
      {"polynomial_schedule", {"polynomial"}, {rate, {"end_value", "end"}, {"power", "power", 1}, steps}},
      {"linear_schedule", {"polynomial", {{"power", 1.0}}}, {rate, {"end_value", "end"}, steps}},
      {"cosine_decay_schedule", {"cosine"}, {rate, {"decay_steps", "steps"}, {"alpha", "alpha", 0}}},
      {"warmup_cosine_decay_schedule", {"cosine"},
       {rate, {"peak_value", "warmup_target"}, {"warmup_steps", "warmup_steps"}, {"decay_steps", "steps"},
        {"end_value", "alpha", 0}},
       {}, {ToWarmupCosine, FromWarmupCosine}},
      // Of constant schedules, which the row has as their values.
      {"join_schedules", {"piecewise"}, {{"schedules", "values"}, {"boundaries", "boundaries", {}, Argument::kWhole}},
       {}, {ToJoined, FromJoined}},
  };
  // clang-format on
  return classes;
}

}  // namespace onnx_resume::optax
