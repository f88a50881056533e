#include "converters/keras/optimizer/convert.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cmath>

#include "converters/keras/optimizer/classes.h"

namespace onnx_resume::keras {
namespace {

using enum Generation;

Json Serialized(std::string_view module, std::string_view name, Json config) {
  return {{"module", module}, {"class_name", name}, {"config", std::move(config)}, {"registered_name", nullptr}};
}

// Keras takes counts of steps as integers.
Json Whole(double number) { return number == std::floor(number) ? Json(WholeSteps(number)) : Json(number); }

Json WriteSchedule(double base, const Spec& spec, const ScheduleClass& type) {
  Json config = Json::object();
  if (spec.kind == "piecewise") {
    config = {{"boundaries", Json::array()}, {"values", {base}}};
    for (const double boundary : spec.Numbers("boundaries")) config["boundaries"].push_back(Whole(boundary));
    for (const double value : spec.Numbers("values")) config["values"].push_back(value);
  } else {
    config["initial_learning_rate"] = base;
  }
  for (const Field& field : type.fields)
    config[field.keras] =
        &field == type.fields.data() ? Whole(spec.NumberOr(field.ours, 0)) : Json(spec.NumberOr(field.ours, 0));
  if (type.flag) config[type.flag] = spec.Flag(type.flag);
  if (spec.Has("warmup_target"))
    config.update({{"warmup_target", spec.NumberOr("warmup_target", 0)},
                   {"warmup_steps", Whole(spec.NumberOr("warmup_steps", 0))}});
  return Serialized("keras.optimizers.schedules", type.name, config);
}

class Writer {
 public:
  Writer(Recipe& recipe, Generation generation)
      : recipe_(recipe), rule_(recipe.rule()), generation_(generation), target_(NameOf(generation)) {}

  Json Write() {
    const OptimizerClass& type = FindClass();
    config_["name"] = generation_ == kKeras3 ? absl::AsciiStrToLower(type.name) : std::string(type.name);
    if (generation_ == kKeras2) config_.update({{"jit_compile", false}, {"is_legacy_optimizer", false}});
    if (generation_ == kKeras3)
      config_.update({{"loss_scale_factor", nullptr}, {"gradient_accumulation_steps", nullptr}});
    WriteRate();
    for (const Field& field : type.fields) config_[field.keras] = rule_.NumberOr(field.ours, 0);
    WriteRule();
    // A legacy class would replace 0 by its default.
    if (generation_ == kLegacy && Member(config_, "epsilon") == 0) config_["epsilon"] = 1e-30;
    if (recipe_.group.decay && generation_ == kLegacy)
      recipe_.Differs("weight_decay: Keras 2 legacy has none, so it is left out");
    if (recipe_.group.decay && generation_ != kLegacy)
      config_["weight_decay"] = recipe_.DecayAs("rate_scaled", target_);
    for (const Spec& step : recipe_.steps) WriteStep(step);
    return WithLossScale(
        Serialized(generation_ == kLegacy ? "keras.optimizers.legacy" : "keras.optimizers", type.name, config_));
  }

 private:
  const OptimizerClass& FindClass() const {
    const std::string rule = rule_.kind == "momentum" ? "sgd" : rule_.kind;
    const bool decays = recipe_.group.decay && generation_ != kLegacy;
    for (const OptimizerClass& type : OptimizerClasses()) {
      if (type.rule == rule && type.In(generation_) && !type.addons && !type.name.ends_with("Optimizer") &&
          (rule != "adam" || decays == (type.name == "AdamW")))
        return type;
    }
    recipe_.RefuseRule(target_);
  }

  void WriteRate() {
    std::vector<Spec> schedules = recipe_.group.rate.schedules;
    if (generation_ == kLegacy && rule_.kind != "nadam") {
      const bool is_decay =
          !schedules.empty() && schedules.back().kind == "inverse_time" && schedules.back().Number("steps") == 1;
      config_["decay"] = is_decay ? schedules.back().Number("factor") : 0.0;
      if (is_decay) schedules.pop_back();
    }
    config_["learning_rate"] = recipe_.group.rate.base;
    for (const Spec& schedule : schedules) {
      const auto type = std::ranges::find(ScheduleClasses(), schedule.kind, &ScheduleClass::kind);
      if (&schedule != schedules.data() || type == ScheduleClasses().end() ||
          (generation_ == kLegacy && rule_.kind == "nadam")) {
        recipe_.Drop(schedule, target_);
      } else {
        config_["learning_rate"] = WriteSchedule(recipe_.group.rate.base, schedule, *type);
      }
    }
  }

  void WriteRule() {
    const std::string& kind = rule_.kind;
    const bool legacy = generation_ == kLegacy;
    recipe_.ExpectRateInBuffer(true, target_);
    if (kind == "sgd" || kind == "momentum") {
      config_.update({{"momentum", rule_.NumberOr("momentum", 0)}, {"nesterov", rule_.Is("nesterov", true)}});
      if (rule_.Has("dampening")) recipe_.Differs(absl::StrCat("dampening: ", target_, " has none, so it is left out"));
    } else if (kind == "adam") {
      config_["amsgrad"] = rule_.Is("amsgrad", true);
      recipe_.ExpectEpsilonAt("raw", target_);
      if (rule_.Is("amsgrad_of", "corrected"))
        recipe_.Differs(absl::StrCat("amsgrad: ", target_, " takes the maximum before bias correction"));
    } else if (kind == "adagrad") {
      const auto [start, epsilon] = recipe_.AdagradFor(legacy ? "outside" : "inside", target_);
      config_.update({{"initial_accumulator_value", start}, {"epsilon", epsilon}});
    } else if (kind == "rmsprop") {
      config_.update({{"momentum", rule_.NumberOr("momentum", 0)}, {"centered", rule_.Is("centered", true)}});
      recipe_.ExpectEpsilonAt(legacy && !rule_.Has("momentum") ? "outside" : "inside", target_);
    } else if (kind == "adamax") {
      recipe_.ExpectEpsilonAt("denominator", target_);
    } else if (kind == "nadam") {
      // from_config overwrites `decay` with this argument.
      if (legacy)
        config_.update(
            {{"decay", rule_.NumberOr("momentum_decay", 0)}, {"schedule_decay", rule_.NumberOr("momentum_decay", 0)}});
      if (!legacy && rule_.NumberOr("momentum_decay", 0) != 1)
        recipe_.Differs(absl::StrCat("momentum_decay: it is fixed at 1 in ", target_));
    } else if (kind == "lamb" && rule_.Has("weight_decay")) {
      config_["weight_decay"] = rule_.NumberOr("weight_decay", 0);
      recipe_.Differs("weight_decay: the source has it inside the trust ratio, and Keras 3 applies it before");
    } else if (rule_.Has("warmup_steps")) {
      config_["warmup_steps"] = Whole(rule_.NumberOr("warmup_steps", 0));
    }
  }

  void WriteStep(const Spec& step) {
    static const std::map<std::string, std::string> clips = {
        {"clip_value", "clipvalue"}, {"clip_norm", "clipnorm"}, {"clip_global_norm", "global_clipnorm"}};
    // Only a legacy class clips twice: by value, then by a norm.
    const bool may_clip =
        last_clip_.empty() || (generation_ == kLegacy && last_clip_ == "clip_value" && step.kind != "clip_value");
    if (clips.contains(step.kind) && may_clip) {
      config_[clips.at(step.kind)] = step.NumberOr("limit", 0);
      last_clip_ = step.kind;
    } else if (step.kind == "accumulate" && generation_ == kKeras3) {
      config_["gradient_accumulation_steps"] = step.Integer("batches");
    } else if (step.kind == "ema" && generation_ != kLegacy) {
      const int64_t period = step.Integer("overwrite_every");
      config_.update({{"use_ema", true},
                      {"ema_momentum", step.NumberOr("momentum", 0)},
                      {"ema_overwrite_frequency", period > 0 ? Json(period) : Json()}});
      if (step.Is("restart_at_first_update", true) != (generation_ == kKeras3) || step.Has("start_step")) {
        recipe_.Differs(absl::StrCat("ema: the source and ", target_, " start the average from different weights"));
      }
    } else {
      recipe_.Drop(step, target_);
    }
  }

  Json WithLossScale(Json inner) {
    if (!recipe_.loss_scale) return inner;
    const LossScale& scale = *recipe_.loss_scale;
    const bool dynamic = scale.growth_steps > 0;
    if (generation_ == kKeras3 && !dynamic) {
      inner["config"]["loss_scale_factor"] = scale.scale;
      return inner;
    }
    if (dynamic && scale.count_skipped_steps != (generation_ != kKeras3)) {
      recipe_.Differs("loss scale: only Keras 2 counts a skipped step and keeps the scale at 1 or more");
    }
    Json config = {{"inner_optimizer", std::move(inner)},
                   {"initial_scale", scale.scale},
                   {"dynamic_growth_steps", dynamic ? Json(scale.growth_steps) : Json()}};
    if (generation_ == kKeras3) return Serialized("keras.optimizers", "LossScaleOptimizer", config);
    config["dynamic"] = dynamic;
    // Without a module, Keras 2 finds its wrappers by name.
    return {{"class_name", generation_ == kKeras2 ? "LossScaleOptimizerV3" : "LossScaleOptimizer"}, {"config", config}};
  }

  Recipe& recipe_;
  const Spec& rule_;
  Generation generation_;
  std::string_view target_;
  Json config_ = Json::object();
  std::string last_clip_;
};

}  // namespace

bool OnlyKeras3Has(const Json& serialized) {
  const OptimizerSetup setup = ReadOptimizer(Untangle(serialized), {});
  return serialized.is_object() &&
         (setup.routing == OptimizerSetup::Routing::kByPath || setup.optimizers[0].other_group);
}

Recipe ReadConfig(const Json& serialized) {
  const OptimizerSetup setup = ReadOptimizer(Untangle(serialized), {});
  if (setup.routing != OptimizerSetup::Routing::kSingle) {
    Refuse(Unsupported("a MultiOptimizer is no single optimizer of the target. Convert each of its inner optimizers."));
  }
  const KerasOptimizer& optimizer = setup.optimizers[0];
  Recipe recipe{optimizer.group, optimizer.steps, setup.loss_scale};
  recipe.nadam_product_per_weight = optimizer.generation == kKeras2 && optimizer.group.rule.kind == "nadam";
  if (!optimizer.without_decay.empty())
    recipe.Differs("exclude_from_weight_decay: the target's config cannot name weights, so all of them decay");
  if (!optimizer.without_trust_ratio.empty())
    recipe.Differs("exclude_from_layer_adaptation: the target's config cannot name weights, so all have a trust ratio");
  return recipe;
}

Json WriteConfig(Recipe& recipe, Generation generation) { return Writer(recipe, generation).Write(); }

}  // namespace onnx_resume::keras
