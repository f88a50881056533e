#include <absl/strings/strip.h>

#include <map>

#include "converters/optax/config.h"

namespace onnx_resume::optax {
namespace {

std::string NameOf(const Json& call) { return std::string(absl::StripPrefix(TextMember(call, "name"), "optax.")); }

Scheduled ReadRate(const Json& given);

Scheduled Joined(Config& c) {
  std::vector<double> values;
  for (const Json& part : c.Get("schedules")) {
    const Scheduled constant = ReadRate(part);
    if (!constant.schedules.empty()) Refuse(Unsupported("only constant schedules can be joined in another dialect."));
    values.push_back(constant.base);
  }
  std::vector<double> boundaries = c.Numbers("boundaries");
  if (values.size() != boundaries.size() + 1) Refuse(Invalid("it needs one schedule more than boundaries."));
  for (double& boundary : boundaries) boundary -= 1;
  return {values[0],
          {{"piecewise", {{"boundaries", boundaries}, {"values", std::vector(values.begin() + 1, values.end())}}}}};
}

Scheduled ReadSchedule(const std::string& name, Config& c) {
  c.RequireOff({"transition_begin"});
  if (c.Number("exponent", 1) != 1) Refuse(Unsupported("no other dialect has 'exponent'."));
  if (name == "constant_schedule") return {c.Number("value")};
  if (name == "join_schedules") return Joined(c);
  Spec spec;
  if (name == "exponential_decay") {
    spec = {"exponential",
            {{"steps", c.Number("transition_steps")},
             {"factor", c.Number("decay_rate")},
             {"staircase", c.Flag("staircase")}}};
  } else if (name == "polynomial_schedule" || name == "linear_schedule") {
    spec = {"polynomial",
            {{"steps", c.Number("transition_steps")}, {"end", c.Number("end_value")}, {"power", c.Number("power", 1)}}};
  } else if (name == "cosine_decay_schedule") {
    spec = {"cosine", {{"steps", c.Number("decay_steps")}, {"alpha", c.Number("alpha", 0)}}};
  } else if (name == "warmup_cosine_decay_schedule") {
    spec = {"cosine",
            {{"steps", c.Number("decay_steps") - c.Number("warmup_steps")},
             {"alpha", c.Number("end_value", 0) / c.Number("peak_value")},
             {"warmup_target", c.Number("peak_value")},
             {"warmup_steps", c.Number("warmup_steps")}}};
  } else {
    Refuse(Unsupported("no other dialect has this schedule."));
  }
  // Optax takes these for a constant rate.
  if (c.Number("transition_steps", 1) <= 0 || c.Number("decay_rate", 1) == 0) return {c.Number("init_value")};
  return {c.Number("init_value"), {spec}};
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
      recipe_.steps.push_back(name == "clip" ? Spec{"clip_value", {{"limit", c.Number("max_delta")}}}
                                             : Spec{"clip_global_norm", {{"limit", c.Number("max_norm")}}});
    } else if (name == "add_decayed_weights") {
      Decay(c.Number("weight_decay", 0));
    } else if (name == "trace") {
      Trace(c.Number("decay"), c.Flag("nesterov"));
    } else if (name == "scale_by_trust_ratio") {
      TrustRatio();
    } else if (name == "scale_by_learning_rate") {
      Rate(c);
    } else if (name.starts_with("scale_by_")) {
      Scale(name.substr(9), c, 1e-8);
    } else {
      Alias(name, c);
    }
  }

  Recipe Finish() && {
    if (stage_ < Stage::kRate)
      Refuse(Invalid("'chain' must apply a rate, as optax.sgd or optax.scale_by_learning_rate does."));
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
      Refuse(Unsupported("no other dialect has it at this place in a chain."));
    stage_ = stage;
  }

  void Scale(const std::string& kind, Config& c, double epsilon) {
    Reach(Stage::kScaling);
    Spec& rule = recipe_.group.rule;
    if (kind == "adam" || kind == "amsgrad" || kind == "radam" || kind == "adamax") {
      rule = {kind == "amsgrad" ? "adam" : kind,
              {{"beta1", c.Number("b1", 0.9)},
               {"beta2", c.Number("b2", 0.999)},
               {"epsilon", c.Number("eps", epsilon)},
               {"epsilon_at", kind == "adamax" ? "max" : "corrected"}}};
      if (kind == "amsgrad") rule.settings.insert({{"amsgrad", true}, {"amsgrad_of", "corrected"}});
      if (kind == "radam") rule.settings["threshold"] = c.Number("threshold", 5);
      if (kind == "adam" && c.Flag("nesterov")) {
        // A momentum schedule that is over at once.
        rule.kind = "nadam";
        rule.settings["momentum_decay"] = 1e6;
      }
    } else if (kind == "rss") {
      rule = {"adagrad",
              {{"initial_accumulator", c.Number("initial_accumulator_value", 0.1)},
               {"epsilon", c.Number("eps", 1e-7)},
               {"epsilon_at", "inside"}}};
    } else if (kind == "rms" || kind == "stddev") {
      rule = {"rmsprop",
              {{"rho", c.Number("decay", 0.9)},
               {"epsilon", c.Number("eps", 1e-8)},
               {"centered", kind == "stddev"},
               {"epsilon_at", c.Flag("eps_in_sqrt", true) ? "inside" : "outside"}}};
    } else if (kind == "adadelta") {
      rule = {"adadelta", {{"rho", c.Number("rho", 0.9)}, {"epsilon", c.Number("eps", 1e-6)}}};
    } else if (kind == "lion") {
      rule = {"lion", {{"beta1", c.Number("b1", 0.9)}, {"beta2", c.Number("b2", 0.99)}}};
    } else {
      Refuse(Unsupported("no other dialect has it."));
    }
  }

  void Decay(double amount) {
    if (amount == 0) return;
    if (recipe_.group.decay) Refuse(Unsupported("no other dialect decays twice."));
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
      Refuse(Unsupported("no other dialect has this momentum with this rule."));
    }
    Reach(late ? Stage::kLateTrace : Stage::kTrace);
    if (rule.kind == "sgd") rule = {"momentum", {{"nesterov", nesterov}}};
    rule.settings.insert({{"momentum", momentum}, {"rate_in_buffer", late}});
  }

  void TrustRatio() {
    Spec& rule = recipe_.group.rule;
    if (rule.kind != "adam" || rule.Is("amsgrad", true) || stage_ >= Stage::kRate)
      Refuse(Unsupported("other dialects have it only after Adam's scaling, as LAMB."));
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
    if (!scaling_and_decay.contains(name)) Refuse(Unsupported("no other dialect has it."));
    const auto& [scaling, default_decay] = scaling_and_decay.at(name);
    const double decay = c.Number("weight_decay", default_decay);
    if (name.starts_with("nadam") && !c.Has("nesterov")) c.Set("nesterov", true);
    if (name == "adadelta") Decay(decay);
    if (name == "sgd") {
      Trace(c.Number("momentum", 0), c.Flag("nesterov"));
    } else {
      Scale(name == "rmsprop" && c.Flag("centered") ? "stddev" : scaling, c, name == "lamb" ? 1e-6 : 1e-8);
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
