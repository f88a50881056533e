#include "converters/keras/optimizer/convert.h"

#include <absl/strings/ascii.h>

#include "converters/keras/optimizer/classes.h"

namespace onnx_resume::keras {
namespace {

using enum Generation;

Json Serialized(std::string_view module, std::string_view name, Json config) {
  return {{"module", module}, {"class_name", name}, {"config", std::move(config)}, {"registered_name", nullptr}};
}

class Writer {
 public:
  Writer(Recipe& recipe, Generation generation) : recipe_(recipe), generation_(generation) {
    recipe.target = NameOf(generation);
  }

  Json Write() {
    const Spec& rule = recipe_.rule();
    const bool legacy = generation_ == kLegacy;
    const bool decays = recipe_.group.decay && !legacy;
    const OptimizerClass* type = ClosestClass(OptimizerClasses(), rule, [&](const OptimizerClass& each) {
      return each.In(generation_) && !each.addons && !each.name.ends_with("Optimizer") &&
             each.name != (decays ? "Adam" : "AdamW");
    });
    if (!type) recipe_.RefuseRule();
    config_["name"] = generation_ == kKeras3 ? absl::AsciiStrToLower(type->name) : std::string(type->name);
    if (generation_ == kKeras2) config_.update({{"jit_compile", false}, {"is_legacy_optimizer", false}});
    if (generation_ == kKeras3)
      config_.update({{"loss_scale_factor", nullptr}, {"gradient_accumulation_steps", nullptr}});
    WriteRate(/*may_schedule=*/!type->FindArgument("decay"));
    config_.update(recipe_.Write(*type, rule));
    // A legacy class would replace 0 by its default.
    if (legacy && Member(config_, "epsilon") == 0) config_["epsilon"] = kNegligibleEpsilon;
    if (rule.Has("weight_decay")) config_["weight_decay"] = rule.Number("weight_decay");
    if (recipe_.group.decay && legacy) recipe_.Differs("weight_decay: Keras 2 legacy has none, so it is left out");
    if (decays) config_["weight_decay"] = recipe_.DecayAs("rate_scaled");
    for (const Spec& step : recipe_.steps) WriteStep(step);
    return WithLossScale(Serialized(legacy ? "keras.optimizers.legacy" : "keras.optimizers", type->name, config_));
  }

 private:
  void WriteRate(bool may_schedule) {
    std::vector<Spec> schedules = recipe_.group.rate.schedules;
    if (generation_ == kLegacy && may_schedule) {
      // With periods of one step, a staircase changes nothing.
      const StockClass decay{"decay", {"inverse_time", {{"steps", 1.0}}}, {{"decay", "factor"}, {"any", "staircase"}}};
      const bool is_decay = !schedules.empty() && decay.DistanceTo(schedules.back());
      config_["decay"] = is_decay ? schedules.back().Number("factor") : 0.0;
      if (is_decay) schedules.pop_back();
    }
    double rate = config_["learning_rate"] = recipe_.group.rate.base;
    for (const Spec& schedule : schedules) {
      if (const StockClass* type = ClosestClass(ScheduleClasses(), schedule);
          type && may_schedule && &schedule == schedules.data()) {
        config_["learning_rate"] =
            Serialized("keras.optimizers.schedules", type->name, recipe_.Write(*type, schedule, &rate));
      } else {
        recipe_.Drop(schedule.kind);
      }
    }
  }

  void WriteStep(const Spec& step) {
    const std::vector<StockClass> options = StepOptions(generation_);
    const StockClass* option = ClosestClass(options, step);
    // Only a legacy class clips twice: by value, then by a norm.
    const bool may_clip =
        last_clip_.empty() || (generation_ == kLegacy && last_clip_ == "clip_value" && step.kind != "clip_value");
    if (!option || (step.Has("limit") && !may_clip)) return recipe_.Drop(step.kind);
    if (step.Has("limit")) last_clip_ = step.kind;
    config_[option->name] = true;
    config_.update(recipe_.Write(*option, step));
    if (step.Has("momentum") && step.Integer("overwrite_every") <= 0) config_["ema_overwrite_frequency"] = nullptr;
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
  Generation generation_;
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
    Refuse(Unsupported("a MultiOptimizer has no equivalent in the target. Convert each of its inner optimizers."));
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
