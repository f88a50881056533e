// transformers' schedules. Each is a LambdaLR, whose state holds neither the kind nor the numbers.
#include <cmath>

#include "base/refusal.h"
#include "base/registry.h"
#include "converters/torch/optimizer/schedulers.h"

namespace onnx_resume::torch {
namespace {

struct Arguments {
  Config& config;
  double peak;
  int64_t warmup;

  double Span() const { return static_cast<double>(config.Count("total") - warmup); }
  double Floor() const { return config.Has("min_lr") ? config.Number("min_lr") / peak : config.Number("min_lr_rate"); }
  // A line from 0, and then `rest`.
  std::vector<Spec> After(const Spec& rest) const {
    return {Confined(Ramp(0, 1, static_cast<double>(warmup)), 0, warmup), Confined(rest, warmup)};
  }
};

using A = const Arguments&;

Spec Waves(A a, double floor) {
  Spec waves = Ramp(1, floor, a.Span(), "cosine");
  waves.settings.insert({{"half_waves", 2 * a.config.Number("num_cycles", 0.5)}, {"endless", true}});
  return waves;
}

std::vector<Spec> Restarts(A a) {
  Spec restarts = Ramp(1, 0, a.Span(), "restarts");
  restarts.settings["half_waves"] = a.config.Number("num_cycles", 1);
  return a.After(restarts);
}

std::vector<Spec> PolynomialAfterWarmup(A a) {
  Spec fall = Ramp(1, a.config.Number("lr_end", 1e-7) / a.peak, a.Span());
  fall.settings["power"] = a.config.Number("power", 1);
  return a.After(fall);
}

// Both halves run one step ahead of the other schedules.
std::vector<Spec> CosineWarmupWithFloor(A a) {
  const auto warmup = static_cast<double>(a.warmup);
  Spec waves = Waves(a, a.Floor());
  waves.settings["lead"] = 1.0;
  return {Confined(Ramp(a.config.Number("warmup_lr_rate", 1 / std::max(warmup, 1.0)), 1, warmup - 1), 0, a.warmup),
          Confined(waves, a.warmup)};
}

std::vector<Spec> WarmupStableDecay(A a) {
  Config& c = a.config;
  const double floor = c.Number("min_lr_ratio", 0);
  const int64_t decay = c.Int("num_decay_steps");
  const int64_t stable_until =
      c.Has("num_stable_steps") ? a.warmup + c.Int("num_stable_steps") : c.Count("total") - decay;
  const std::string rising = c.Choice("warmup_type", {"linear", "cosine", "1-sqrt"});
  const std::string falling = c.Choice("decay_type", {"cosine", "linear", "1-sqrt"});
  Spec rise = Ramp(floor, 1, static_cast<double>(a.warmup), rising == "cosine" ? "cosine" : "line");
  if (rising == "1-sqrt") rise.settings["power"] = 0.5;
  Spec fall = Ramp(1, floor, static_cast<double>(decay),
                   falling == "cosine"   ? "cosine"
                   : falling == "linear" ? "line"
                                         : "square_root");
  fall.settings["half_waves"] = 2 * c.Number("num_cycles", 0.5);
  return {Confined(rise, 0, a.warmup), Confined(fall, stable_until, stable_until + decay),
          Confined(Ramp(floor, floor, 1), stable_until + decay)};
}

struct Entry {
  std::string_view name;
  std::string_view function;
  std::vector<Spec> (*build)(A);
};

std::vector<Spec> ConstantAfterWarmup(A a) {
  return a.warmup == 0 ? std::vector<Spec>() : std::vector{Ramp(0, 1, static_cast<double>(a.warmup))};
}

const std::vector<Entry>& Entries() {
  static const std::vector<Entry> entries = {
      {"constant", "get_constant_schedule", ConstantAfterWarmup},
      {"constant_with_warmup", "get_constant_schedule_with_warmup", ConstantAfterWarmup},
      {"linear", "get_linear_schedule_with_warmup",
       [](A a) { return a.After(Ramp(a.Span() > 0 ? 1 : 0, 0, a.Span())); }},
      {"cosine", "get_cosine_schedule_with_warmup", [](A a) { return a.After(Waves(a, 0)); }},
      {"cosine_with_restarts", "get_cosine_with_hard_restarts_schedule_with_warmup", Restarts},
      {"cosine_with_min_lr", "get_cosine_with_min_lr_schedule_with_warmup",
       [](A a) { return a.After(Waves(a, a.Floor())); }},
      {"cosine_warmup_with_min_lr", "get_cosine_with_min_lr_schedule_with_warmup_lr_rate", CosineWarmupWithFloor},
      {"polynomial", "get_polynomial_decay_schedule_with_warmup", PolynomialAfterWarmup},
      {"inverse_sqrt", "get_inverse_sqrt_schedule",
       [](A a) {
         return a.After(
             {"inverse_sqrt",
              {{"steps", a.config.Number("timescale", a.warmup > 0 ? static_cast<double>(a.warmup) : 10000)}}});
       }},
      {"warmup_stable_decay", "get_wsd_schedule", WarmupStableDecay},
  };
  return entries;
}

}  // namespace

std::string NamedScheduleKinds() { return EntryNames(Entries()); }

Json CallOfNamedSchedule(const Json& call) {
  const Entry* entry = FindEntry(Entries(), TextMember(call, "name"));
  if (!entry) return call;
  Json kwargs = Json::object();
  for (const auto& [key, value] : Member(call, "kwargs").items())
    kwargs[key == "warmup" ? "num_warmup_steps" : key == "total" ? "num_training_steps" : key] = value;
  kwargs.erase("lr");
  return {{"name", entry->function}, {"kwargs", kwargs}};
}

std::vector<Spec> NamedSchedule(const Json& call, double peak) {
  const std::string name = TextMember(call, "name");
  const Entry* entry = FindEntry(Entries(), name);
  if (!entry)
    Refuse(Invalid("the schedule '", name, "' is not one of hold, ", NamedScheduleKinds(),
                   ", nor a class of torch's such as StepLR."));
  return At("the schedule " + name, [&] {
    Config config(Member(call, "kwargs"));
    config.Rename("num_warmup_steps", "warmup");
    config.Rename("num_training_steps", "total");
    config.Ignore({"total", "lr"});
    const double warmup = config.Number("warmup", 0);
    if (warmup < 0 || warmup > 0x1p40)
      Refuse(Invalid("'warmup' must be a number of steps, or a share of 'total' below 1."));
    const double steps =
        warmup > 0 && warmup < 1 ? std::ceil(static_cast<double>(config.Count("total")) * warmup) : warmup;
    std::vector<Spec> schedules = entry->build({config, peak, WholeSteps(steps)});
    config.Finish();
    return schedules;
  });
}

}  // namespace onnx_resume::torch
