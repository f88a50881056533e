#include "converters/keras/optimizer/setup.h"

#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <cmath>

#include "converters/keras/optimizer/classes.h"

namespace onnx_resume::keras {
namespace {

using enum Generation;

// A serialized optimizer, with the signs of its origin taken out of its name.
struct Named {
  explicit Named(const Json& serialized)
      : given(serialized.is_string() ? serialized.get<std::string>() : TextMember(serialized, "class_name")),
        module(TextMember(serialized, "module")),
        config(Member(serialized, "config")) {
    if (given.empty()) Refuse(Invalid("an optimizer is a name, or an object with 'class_name' and 'config'."));
    std::string_view rest = given;
    addons = absl::ConsumePrefix(&rest, "Addons>") || module.starts_with("tensorflow_addons") ||
             TextMember(serialized, "registered_name").starts_with("Addons>");
    keras2 = absl::ConsumePrefix(&rest, "Custom>") || module.ends_with("experimental");
    name = Folded(rest);
    if (name.starts_with("experimental")) {
      name.erase(0, 12);
      keras2 = true;
    }
    custom = !addons && !module.empty() && !IsBuiltIn(serialized);
    config.Ignore({"name", "jit_compile", "is_legacy_optimizer", "shared_object_id"});
  }

  std::string given;
  std::string module;
  Config config;
  std::string name;
  bool addons = false;
  bool keras2 = false;
  bool custom = false;
};

Generation GenerationOf(Named& named, const OptimizerContext& context) {
  Config& config = named.config;
  const Dialect& dialect = context.dialect;
  if (named.addons) return kLegacy;
  if (context.generation) return *context.generation;
  if (dialect.keras3()) return kKeras3;
  if (named.name.ends_with("optimizer")) return kLegacy;  // As all of tf.compat.v1.train are called.
  if (dialect.standalone() || (dialect.inside_tensorflow && !config.Has("name"))) return kStandalone;
  if (dialect.major == 0 && (config.Mentions("loss_scale_factor") || config.Mentions("gradient_accumulation_steps")))
    return kKeras3;
  if (config.Has("is_legacy_optimizer")) return config.Flag("is_legacy_optimizer") ? kLegacy : kKeras2;
  if (named.keras2 || config.Mentions("jit_compile")) return kKeras2;
  if (named.module.find("legacy") != std::string::npos || config.Has("decay") || config.Has("lr") ||
      config.Has("schedule_decay"))
    return kLegacy;
  return dialect.major == 0 ? kKeras3 : dialect.AtLeast(2, 11) ? kKeras2 : kLegacy;
}

std::vector<Spec> ReadClipping(Config& config, Generation generation, const Dialect& dialect) {
  std::map<std::string_view, std::optional<Spec>> clips;
  for (const StockClass& option : StepOptions(kLegacy)) {
    if (config.Get(option.name) != INFINITY && config.Number(option.name, 0) > 0)
      clips[option.name] = option.Read(config);
  }
  if (auto& norm = clips["clipnorm"]; norm && generation == kStandalone && !dialect.inside_tensorflow)
    norm->kind = "clip_global_norm";
  std::vector<Spec> steps;
  for (const char* key : generation == kLegacy ? std::array{"clipvalue", "clipnorm", "global_clipnorm"}
                                               : std::array{"clipnorm", "global_clipnorm", "clipvalue"}) {
    // The newer classes apply only the first that is set.
    if (const auto& clip = clips[key]; clip && (generation <= kLegacy || steps.empty())) steps.push_back(*clip);
  }
  return steps;
}

void ReadAccumulation(Config& config, const Dialect& dialect, KerasOptimizer& optimizer) {
  if (!config.Has("gradient_accumulation_steps")) return;
  Spec accumulate{"accumulate", {{"batches", config.Count("gradient_accumulation_steps")}}};
  if (!dialect.keras3() || dialect.AtLeast(3, 5)) {
    optimizer.steps.insert(optimizer.steps.begin(), accumulate);
    return;
  }
  // Earlier versions clip each batch, count batches in place of updates, and decay after every batch.
  if (optimizer.group.decay)
    Refuse(
        Unsupported("before Keras 3.5, weight decay with gradient accumulation works in a way that is not supported."));
  accumulate.settings["count_batches"] = true;
  optimizer.steps.push_back(accumulate);
}

void ReadModernOptions(Config& config, const Dialect& dialect, KerasOptimizer& optimizer, OptimizerSetup& setup) {
  if (const double decay = config.Number("weight_decay", 0); decay != 0)
    optimizer.group.decay = {"rate_scaled", {decay}};
  for (const char* ignored : {"lr", "decay"}) {
    if (config.Number(ignored, 0) != 0)
      setup.evidence.push_back(absl::StrCat("'", ignored, "' is ignored, as this Keras ignores it."));
  }
  if (optimizer.generation == kKeras3) {
    ReadAccumulation(config, dialect, optimizer);
    if (config.Has("loss_scale_factor")) setup.loss_scale = {.scale = config.Number("loss_scale_factor")};
  }
  const Spec ema = FindEntry(StepOptions(optimizer.generation), "use_ema")->Read(config);
  if (config.Flag("use_ema")) optimizer.steps.push_back(ema);
}

const OptimizerClass& FindClass(const Named& named, Generation generation) {
  for (const OptimizerClass& type : OptimizerClasses()) {
    if (!named.custom && Folded(type.name) == named.name && type.In(generation) && (type.addons || !named.addons))
      return type;
  }
  Refuse(
      Unsupported("the optimizer '", named.given, "' is custom code, or is not supported in ", NameOf(generation),
                  ". If one in docs/support.md has the same update rule, give its config with --optimizer FILE.json."));
}

KerasOptimizer ReadPlain(Named& named, const OptimizerContext& context, OptimizerSetup& setup) {
  Config& config = named.config;
  // These exist only in Addons, whatever the file's generation.
  named.addons |= named.name == "sgdw" || named.name == "rectifiedadam";
  KerasOptimizer optimizer{.generation = GenerationOf(named, context)};
  const OptimizerClass& type = *(optimizer.type = &FindClass(named, optimizer.generation));
  const bool old = optimizer.generation <= kLegacy;
  if (old) config.Rename("lr", "learning_rate");
  if (old && config.Number("epsilon", 1) == 0) config.Set("epsilon", 1e-7);  // They take `epsilon or 1e-7`.

  Group& group = optimizer.group;
  group.rate = ReadScheduled(config, "learning_rate", type.default_rate);
  group.rule = type.Read(config);
  const auto schedules_before = std::ssize(group.rate.schedules);
  if (type.read_rest) type.read_rest(config, optimizer);
  // TensorFlow and torch read the slot only after they have changed it.
  if (group.rule.Find("x_from")) group.rule.settings["x_from"] = context.dialect.backend == "jax" ? "old_z" : "new_z";

  optimizer.steps = ReadClipping(config, optimizer.generation, context.dialect);
  if (!old) {
    ReadModernOptions(config, context.dialect, optimizer, setup);
  } else if (const double decay = config.Number("decay", 0); decay > 0 && !type.FindArgument("decay")) {
    group.rate.schedules.insert(group.rate.schedules.begin() + schedules_before,
                                {"inverse_time", {{"steps", 1.0}, {"factor", decay}}});
  }
  return optimizer;
}

void ReadInto(const Json& serialized, const OptimizerContext& context, OptimizerSetup& setup);

void ReadLossScale(Named& named, const OptimizerContext& context, OptimizerSetup& setup) {
  Config& config = named.config;
  if (config.Has("loss_scale")) {
    // The first wrapper's own notation.
    const Json& given = config.Get("loss_scale");
    Config scale(Member(given, "config"));
    config.Set("dynamic", TextMember(given, "class_name") == "DynamicLossScale");
    config.Set("initial_scale", scale.Number(config.Flag("dynamic") ? "initial_loss_scale" : "loss_scale_value"));
    config.Set("dynamic_growth_steps", scale.Get("increment_period"));
    if (scale.Number("multiplier", 2) != 2)
      Refuse(Unsupported("the loss scale's multiplier is not 2, which Keras itself cannot load."));
    scale.Finish();
    config.Rename("optimizer", "inner_optimizer");
  }
  OptimizerContext inner = context;
  if (named.name.ends_with("v1")) inner.generation = kLegacy;
  if (named.name.ends_with("v3")) inner.generation = kKeras2;
  ReadInto(config.Get("inner_optimizer"), inner, setup);
  setup.keras3_scale_wrapper = setup.optimizers.at(0).generation == kKeras3;
  const int64_t growth_steps = config.Count("dynamic_growth_steps", 2000);
  setup.loss_scale = {.scale = config.Number("initial_scale", 32768),
                      .growth_steps = config.Flag("dynamic", true) ? growth_steps : 0,
                      .minimum = setup.keras3_scale_wrapper ? 0.0 : 1.0,
                      .count_skipped_steps = !setup.keras3_scale_wrapper};
  // Early Keras 3 lists the base class's settings, which the wrapper never uses.
  config.Ignore({"learning_rate", "ema_momentum"});
  config.RequireOff({"use_ema"});
}

// Lookahead and MovingAverage call the inner rule directly, so only their own clipping counts.
void ReadAddonsWrapper(Named& named, const OptimizerContext& context, OptimizerSetup& setup) {
  Config& config = named.config;
  ReadInto(config.Get("optimizer"), {context.dialect, kLegacy}, setup);
  KerasOptimizer& optimizer = setup.optimizers.back();
  if (!optimizer.wrapper_slot.empty() || setup.routing != OptimizerSetup::Routing::kSingle) {
    Refuse(Unsupported("one Addons wrapper is inside another, which cannot be resumed."));
  }
  optimizer.without_decay.clear();
  if (optimizer.group.rule.kind == "lamb")
    optimizer.without_decay = Config(Member(config.Get("optimizer"), "config")).Texts("exclude_from_weight_decay");
  optimizer.steps = ReadClipping(config, kLegacy, context.dialect);
  if (named.name == "lookahead") {
    optimizer.wrapper_slot = "slow";
    optimizer.steps.push_back(
        {"lookahead",
         {{"period", config.Count("sync_period", 6)}, {"step_size", config.Number("slow_step_size", 0.5)}}});
    return;
  }
  config.Ignore({"num_updates", "sequential_update"});  // average_decay already reflects it.
  optimizer.wrapper_slot = "average";
  optimizer.steps.push_back({"ema",
                             {{"momentum", config.Number("average_decay", 0.99)},
                              {"start_step", config.Number("start_step", 0)},
                              {"ramp", config.Flag("dynamic_decay")}}});
}

void ReadMulti(Named& named, const OptimizerContext& context, OptimizerSetup& setup) {
  Config& config = named.config;
  if (config.Has("optimizer_specs")) {
    for (const Json& spec : config.Get("optimizer_specs")) {
      ReadInto(Member(spec, "optimizer"), {context.dialect, kLegacy}, setup);
      setup.optimizers.back().members = Config(spec).Texts("weights");
    }
    setup.routing = OptimizerSetup::Routing::kByName;
    config.Ignore({"clipnorm", "clipvalue", "global_clipnorm"});  // It never applies its own.
    return;
  }
  if (TextMember(config.Get("optimizer_map"), "class_name") != "OptimizerMap")
    Refuse(Unsupported("its map is custom code. Use an OptimizerMap."));
  const Json& map = Member(config.Get("optimizer_map"), "config");
  std::map<std::string, size_t> by_identity;
  const auto read = [&](const Json& serialized) -> KerasOptimizer& {
    const Json& identity = Member(serialized, "shared_object_id");
    const auto [entry, added] = by_identity.try_emplace(
        identity.is_null() ? absl::StrCat("#", by_identity.size()) : DumpJson(identity), setup.optimizers.size());
    if (added) ReadInto(serialized, {context.dialect, kKeras3}, setup);
    return setup.optimizers[entry->second];
  };
  for (const auto& [pattern, serialized] : Member(map, "optimizer_map").items())
    read(serialized).members.push_back(pattern);
  const KerasOptimizer* fallback = &read(Member(map, "default_optimizer"));
  setup.default_optimizer = fallback - setup.optimizers.data();
  setup.routing = OptimizerSetup::Routing::kByPath;
  if (config.Has("loss_scale_factor")) setup.loss_scale = {.scale = config.Number("loss_scale_factor")};
}

void ReadInto(const Json& serialized, const OptimizerContext& context, OptimizerSetup& setup) {
  Named named(serialized);
  At(named.given, [&] {
    if (named.name.starts_with("lossscaleoptimizer") && !named.custom) {
      ReadLossScale(named, context, setup);
    } else if ((named.name == "lookahead" || named.name == "movingaverage") && !named.custom) {
      ReadAddonsWrapper(named, context, setup);
    } else if (named.name == "multioptimizer" && !named.custom) {
      ReadMulti(named, context, setup);
    } else {
      setup.optimizers.push_back(ReadPlain(named, context, setup));
    }
    if (const absl::Status unread = Attempt([&] { named.config.Finish(); }); !unread.ok()) {
      Refuse(Unsupported(unread.message(), " If it does not, give the config without it, as --optimizer FILE.json."));
    }
  });
}

}  // namespace

OptimizerSetup ReadOptimizer(const Json& serialized, const OptimizerContext& context) {
  OptimizerSetup setup;
  ReadInto(serialized, context, setup);
  if (setup.optimizers.empty()) Refuse(Invalid("the MultiOptimizer lists no optimizers."));
  return setup;
}

void WrapInDefaultLossScale(OptimizerSetup& setup) {
  setup.loss_scale = {.scale = 32768, .growth_steps = 2000};
  setup.keras3_scale_wrapper = true;
}

}  // namespace onnx_resume::keras
