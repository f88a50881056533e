#include <algorithm>
#include <map>

#include "converters/torch/config.h"
#include "converters/torch/optimizer/classes.h"

namespace onnx_resume::torch {
namespace {

using R = Recipe&;

// Other dialects have some of torch's settings outside the rule.
void TakeOptimizer(const OptimizerClass& type, const Json& kwargs, R r) {
  if (!r.rule().kind.empty()) Refuse(Invalid("the chain has two optimizers."));
  Config config(CompleteOptions(type, kwargs.is_null() ? Json::object() : kwargs));
  config.RequireOff({"maximize"});
  r.group = ReadGroup(type, config);
  config.Finish();
  Spec& rule = r.group.rule;
  if (rule.Has("rate_decay"))
    r.group.rate.schedules.push_back({"inverse_time", {{"steps", 1.0}, {"factor", rule.Number("rate_decay")}}});
  if (rule.Has("weight_decay")) r.group.decay = {"rate_scaled", {rule.Number("weight_decay")}};
  rule.settings.erase("rate_decay");
  rule.settings.erase("weight_decay");
  if (rule.kind != "adafactor") return;
  if (config.Get("eps").at(0).is_null()) rule.settings["epsilon1"] = 1e-30;
  r.Differs("adafactor: torch uses its first epsilon as a floor, and scales by the weight before its decay");
}

bool OtherDialectsHave(const OptimizerClass& type) {
  return type.module == "torch.optim" && type.name != "Muon" && type.name != "ASGD" && type.name != "Rprop" &&
         type.name != "SparseAdam";
}

// Schedulers multiply, and one that goes straight to a value cannot follow another.
void Schedule(R r, Spec schedule) {
  if (!r.has_constant_rate() && schedule.kind != "exponential")
    Refuse(Unsupported("it follows another schedule, and no other dialect can combine the two."));
  r.group.rate.schedules.push_back(std::move(schedule));
}

// Several of these in a row make one table.
void MultiStep(Config& c, R r) {
  std::map<double, double> factors;
  if (!r.has_constant_rate() && r.group.rate.schedules.back().kind == "piecewise") {
    const Spec earlier = r.group.rate.schedules.back();
    r.group.rate.schedules.pop_back();
    double previous = r.group.rate.base;
    for (size_t i = 0; const double value : earlier.Numbers("values"))
      factors[earlier.Numbers("boundaries")[i++]] = value / std::exchange(previous, value);
  }
  for (const double milestone : c.Numbers("milestones"))
    factors.try_emplace(milestone - 1, 1).first->second *= c.Number("gamma", 0.1);
  std::vector<double> boundaries;
  std::vector<double> values;
  for (const auto& [boundary, factor] : factors) {
    boundaries.push_back(boundary);
    values.push_back((values.empty() ? r.group.rate.base : values.back()) * factor);
  }
  Schedule(r, {"piecewise", {{"boundaries", boundaries}, {"values", values}}});
}

void Linear(Config& c, R r) {
  Schedule(r, {"polynomial",
               {{"steps", c.Number("total_iters", 5)},
                {"end", r.group.rate.base * c.Number("end_factor", 1)},
                {"power", 1.0}}});
  r.group.rate.base *= c.Number("start_factor", 1.0 / 3);
}

void Constant(Config& c, R r) {
  Schedule(r,
           {"piecewise",
            {{"boundaries", std::vector{c.Number("total_iters", 5) - 1}}, {"values", std::vector{r.group.rate.base}}}});
  r.group.rate.base *= c.Number("factor", 1.0 / 3);
}

void CosineAnnealing(Config& c, R r) {
  Schedule(r, {"cosine", {{"steps", c.Number("T_max")}, {"alpha", c.Number("eta_min", 0) / r.group.rate.base}}});
  r.Differs("CosineAnnealingLR: its rate rises again after T_max, and the target's stays at the minimum");
}

void ClipNorm(Config& c, R r) {
  if (c.Number("norm_type", 2) != 2) Refuse(Unsupported("no other dialect clips by another norm than the Euclidean."));
  r.steps.push_back({"clip_global_norm", {{"limit", c.Number("max_norm")}}});
  r.Differs("clip_grad_norm_: torch adds 1e-6 to the norm, and the target does not");
}

void GradScaler(Config& c, R r) {
  c.Ignore({"device"});
  if (c.Number("growth_factor", 2) != 2 || c.Number("backoff_factor", 0.5) != 0.5)
    r.Differs("GradScaler: the target only doubles and halves its scale");
  r.loss_scale = {.scale = c.Number("init_scale", 65536), .growth_steps = c.Count("growth_interval", 2000)};
}

struct Reader {
  std::string_view name;
  void (*read)(Config&, R);
};

const std::vector<Reader>& Readers() {
  static const std::vector<Reader> readers = {
      {"ExponentialLR",
       [](Config& c, R r) { Schedule(r, {"exponential", {{"steps", 1.0}, {"factor", c.Number("gamma")}}}); }},
      {"StepLR",
       [](Config& c, R r) {
         Schedule(r, {"exponential",
                      {{"steps", c.Number("step_size")}, {"factor", c.Number("gamma", 0.1)}, {"staircase", true}}});
       }},
      {"MultiStepLR", MultiStep},
      {"ConstantLR", Constant},
      {"LinearLR", Linear},
      {"PolynomialLR",
       [](Config& c, R r) {
         Schedule(
             r, {"polynomial", {{"steps", c.Number("total_iters", 5)}, {"end", 0.0}, {"power", c.Number("power", 1)}}});
       }},
      {"CosineAnnealingLR", CosineAnnealing},
      {"CosineAnnealingWarmRestarts",
       [](Config& c, R r) {
         Schedule(r, {"cosine_restarts",
                      {{"steps", c.Number("T_0")},
                       {"period_factor", c.Number("T_mult", 1)},
                       {"peak_factor", 1.0},
                       {"alpha", c.Number("eta_min", 0) / r.group.rate.base}}});
       }},
      {"clip_grad_value_",
       [](Config& c, R r) { r.steps.push_back({"clip_value", {{"limit", c.Number("clip_value")}}}); }},
      {"clip_grad_norm_", ClipNorm},
      {"GradScaler", GradScaler},
  };
  return readers;
}

}  // namespace

Recipe ReadConfig(const Json& chain) {
  Recipe recipe;
  for (const Json& link : chain) {
    const std::string name = TextMember(link, "name");
    At(name, [&] {
      if (const OptimizerClass* type = FindOptimizerClass(name); type && OtherDialectsHave(*type))
        return TakeOptimizer(*type, Member(link, "kwargs"), recipe);
      const Reader* reader =
          name.starts_with("torch.") ? FindEntry(Readers(), name.substr(name.rfind('.') + 1)) : nullptr;
      if (!reader)
        Refuse(Unsupported(
            "no other dialect has it. Besides optimizers, these of torch convert: ", EntryNames(Readers()), "."));
      if (name.find("lr_scheduler") != std::string::npos && recipe.rule().kind.empty())
        Refuse(Invalid("it must come after the optimizer."));
      Config config(Member(link, "kwargs"));
      reader->read(config, recipe);
      config.Finish();
    });
  }
  if (recipe.rule().kind.empty())
    Refuse(Invalid("'chain' must list an optimizer, such as {\"name\": \"torch.optim.SGD\", \"kwargs\": {}}."));
  return recipe;
}

}  // namespace onnx_resume::torch
