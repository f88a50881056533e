#include <absl/strings/strip.h>

#include <map>

#include "converters/optax/classes.h"
#include "converters/optax/config.h"

namespace onnx_resume::optax {
namespace {

std::string NameOf(const Json& call) { return std::string(absl::StripPrefix(TextMember(call, "name"), "optax.")); }

Scheduled ReadRate(const Json& given);

Scheduled ReadSchedule(const std::string& name, Config& c) {
  c.RequireOff({"transition_begin"});
  if (c.Number("exponent", 1) != 1) Refuse(Unsupported("no other framework has 'exponent'."));
  if (name == "constant_schedule") return {c.Number("value")};
  const StockClass* type = FindEntry(ScheduleClasses(), name);
  if (!type) Refuse(Unsupported("no other framework has this schedule."));
  if (type->FindArgument("schedules")) {
    std::vector<double> values;
    for (const Json& part : c.Get("schedules")) {
      const Scheduled constant = ReadRate(part);
      if (!constant.schedules.empty())
        Refuse(Unsupported("only constant schedules can be joined in another framework."));
      values.push_back(constant.base);
    }
    c.Set("schedules", values);
  }
  Scheduled rate;
  const Spec spec = type->Read(c, &rate.base);
  // Optax takes these for a constant rate.
  if (c.Number("transition_steps", 1) > 0 && c.Number("decay_rate", 1) != 0) rate.schedules = {spec};
  return rate;
}

Spec ReadTransformation(const std::string& name, Config& c) {
  for (const Transformation& type : Transformations()) {
    if (type.name == name && (!type.flag || c.Flag(type.flag))) return type.Read(c);
  }
  Refuse(Unsupported("no other framework has it."));
}

Scheduled ReadRate(const Json& given) {
  if (given.is_number()) return {given.get<double>()};
  return At(given.is_object() ? NameOf(given) : "learning_rate", [&] {
    if (!given.is_object()) Refuse(Invalid("it must be a number or a schedule."));
    Config config(Member(given, "kwargs"));
    const Scheduled rate = ReadSchedule(NameOf(given), config);
    config.Finish();
    return rate;
  });
}

// Reads a chain of the form: clipping, scaling, momentum, the rate, momentum; with one decay somewhere between.
class ChainReader {
 public:
  void Read(const std::string& name, Config& c) {
    c.RequireOff({"eps_root", "initial_scale", "bias_correction", "min_norm"});
    if (name == "clip" || name == "clip_by_global_norm") {
      Reach(Stage::kClipping);
      recipe_.steps.push_back(ReadTransformation(name, c));
    } else if (name == "add_decayed_weights") {
      Decay(c.Number("weight_decay", 0));
    } else if (name == "trace") {
      const Spec trace = ReadTransformation(name, c);
      Trace(trace.NumberOr("momentum", 0), trace.Is("nesterov", true));
    } else if (name == "scale_by_trust_ratio") {
      TrustRatio();
    } else if (name == "scale_by_learning_rate") {
      Rate(c);
    } else if (name.starts_with("scale_by_")) {
      Scale(name, c);
    } else {
      Alias(name, c);
    }
  }

  Recipe Finish() && {
    if (stage_ < Stage::kRate)
      Refuse(Invalid("'chain' must apply a learning rate, as optax.sgd or optax.scale_by_learning_rate does."));
    return std::move(recipe_);
  }

 private:
  enum class Stage : uint8_t {
    kClipping,
    kCoupledDecay,
    kScaling,
    kTrace,
    kScaledDecay,
    kRate,
    kLateTrace,
    kPlainDecay
  };

  void Reach(Stage stage) {
    if (stage < stage_ || (stage == stage_ && stage != Stage::kClipping))
      Refuse(Unsupported("no other framework has it at this place in a chain."));
    stage_ = stage;
  }

  void Scale(const std::string& name, Config& c) {
    Reach(Stage::kScaling);
    recipe_.group.rule = ReadTransformation(name, c);
  }

  void Decay(double amount) {
    if (amount == 0) return;
    if (recipe_.group.decay) Refuse(Unsupported("no other framework decays twice."));
    const bool after_rate = stage_ >= Stage::kRate;
    const bool first = stage_ == Stage::kClipping;
    Reach(first ? Stage::kCoupledDecay : after_rate ? Stage::kPlainDecay : Stage::kScaledDecay);
    recipe_.group.decay = {first ? "coupled" : after_rate ? "plain" : "rate_scaled", {after_rate ? -amount : amount}};
  }

  void Trace(double momentum, bool nesterov) {
    if (momentum == 0) return;
    Spec& rule = recipe_.group.rule;
    const bool late = stage_ >= Stage::kRate;
    const bool carries_decay = late && recipe_.group.decay && recipe_.group.decay->kind == "rate_scaled";
    if ((rule.kind != "sgd" && (rule.kind != "rmsprop" || nesterov)) || rule.Has("momentum") || carries_decay) {
      Refuse(Unsupported("no other framework has this momentum with this optimizer."));
    }
    Reach(late ? Stage::kLateTrace : Stage::kTrace);
    if (rule.kind == "sgd") rule = {"momentum", {{"nesterov", nesterov}}};
    rule.settings.insert({{"momentum", momentum}, {"rate_in_buffer", late}});
  }

  void TrustRatio() {
    Spec& rule = recipe_.group.rule;
    if (rule.kind != "adam" || rule.Is("amsgrad", true) || stage_ >= Stage::kRate)
      Refuse(Unsupported("other frameworks have it only after Adam's scaling, as LAMB."));
    rule.kind = "lamb";
    rule.settings["trust_ratio"] = true;
    if (auto& decay = recipe_.group.decay; decay && decay->kind == "rate_scaled") {
      rule.settings["weight_decay"] = decay->amount.base;
      decay.reset();
    }
  }

  void Rate(Config& c) {
    Reach(Stage::kRate);
    recipe_.group.rate = ReadRate(c.Get("learning_rate"));
  }

  // The optimizers that optax itself defines as such chains.
  void Alias(const std::string& name, Config& c) {
    static const std::map<std::string, std::pair<std::string, double>> scaling_and_decay = {
        {"sgd", {"", 0}},
        {"adam", {"adam", 0}},
        {"adamw", {"adam", 1e-4}},
        {"nadam", {"adam", 0}},
        {"nadamw", {"adam", 1e-4}},
        {"amsgrad", {"amsgrad", 0}},
        {"radam", {"radam", 0}},
        {"adamax", {"adamax", 0}},
        {"adamaxw", {"adamax", 1e-4}},
        {"lamb", {"adam", 0}},
        {"adagrad", {"rss", 0}},
        {"rmsprop", {"rms", 0}},
        {"adadelta", {"adadelta", 0}},
        {"lion", {"lion", 1e-3}}};
    if (!scaling_and_decay.contains(name)) Refuse(Unsupported("no other framework has it."));
    const auto& [scaling, default_decay] = scaling_and_decay.at(name);
    const double decay = c.Number("weight_decay", default_decay);
    if (name.starts_with("nadam") && !c.Has("nesterov")) c.Set("nesterov", true);
    if (name == "lamb" && !c.Has("eps")) c.Set("eps", 1e-6);
    if (name == "adadelta") Decay(decay);
    if (name == "sgd") {
      Trace(c.Number("momentum", 0), c.Flag("nesterov"));
    } else {
      Scale("scale_by_" + (name == "rmsprop" && c.Flag("centered") ? "stddev" : scaling), c);
    }
    if (name != "adadelta") Decay(decay);
    if (name == "lamb") TrustRatio();
    Rate(c);
    if (name == "rmsprop") Trace(c.Number("momentum", 0), c.Flag("nesterov"));
  }

  Recipe recipe_{.group = {.rule = {"sgd"}}};
  Stage stage_ = Stage::kClipping;
};

}  // namespace

Recipe ReadConfig(const Json& chain) {
  ChainReader reader;
  for (const Json& link : chain) {
    At(TextMember(link, "name"), [&] {
      Config config(Member(link, "kwargs"));
      reader.Read(NameOf(link), config);
      config.Finish();
    });
  }
  return std::move(reader).Finish();
}

}  // namespace onnx_resume::optax
