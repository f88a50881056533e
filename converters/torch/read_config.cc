#include <algorithm>
#include <set>

#include "converters/torch/config.h"
#include "converters/torch/optimizer/classes.h"
#include "converters/torch/optimizer/schedulers.h"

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
  r.Differs(kAdafactorCaveat);
}

// The value of stairs or pieces for the counts that follow `boundary`.
double ValueBeyond(const Spec& pieces, double first, double boundary) {
  const std::vector<double>& boundaries = pieces.Numbers("boundaries");
  const auto passed = std::ranges::upper_bound(boundaries, boundary) - boundaries.begin();
  return passed == 0 ? first : pieces.Numbers("values").at(passed - 1);
}

// Several stairs in a row make one table.
Spec PiecesOf(const Spec& stairs, Scheduled& rate) {
  Spec before{"piecewise", {{"boundaries", std::vector<double>()}}};
  if (!rate.schedules.empty() && rate.schedules.back().kind == before.kind) {
    before = rate.schedules.back();
    rate.schedules.pop_back();
  }
  std::set<double> all(before.Numbers("boundaries").begin(), before.Numbers("boundaries").end());
  all.insert(stairs.Numbers("boundaries").begin(), stairs.Numbers("boundaries").end());
  const std::vector<double> boundaries(all.lower_bound(0), all.end());
  std::vector<double> values;
  for (const double at : boundaries) values.push_back(ValueBeyond(before, rate.base, at) * ValueBeyond(stairs, 1, at));
  rate.base *= ValueBeyond(stairs, 1, -1);
  return {"piecewise", {{"boundaries", boundaries}, {"values", values}}};
}

// A scheduler's curve is a factor. Other dialects have the same curves as rates.
Spec InCommonTerms(Spec curve, R r) {
  if (curve.kind == "stairs") return PiecesOf(curve, r.group.rate);
  if (curve.kind == "warm_restarts") {
    return {"cosine_restarts",
            {{"steps", static_cast<double>(curve.Integer("period"))},
             {"period_factor", static_cast<double>(curve.Integer("growth"))},
             {"peak_factor", 1.0},
             {"alpha", curve.Number("to")}}};
  }
  if (curve.kind != "ramp") return curve;
  if (curve.Text("shape") == "cosine") {
    r.Differs("CosineAnnealingLR: its learning rate rises again after T_max, and the target's stays at the minimum");
    return {"cosine", {{"steps", curve.Number("steps")}, {"alpha", curve.Number("to")}}};
  }
  const double peak = std::exchange(r.group.rate.base, r.group.rate.base * curve.Number("from"));
  return {"polynomial",
          {{"steps", curve.Number("steps")}, {"end", peak * curve.Number("to")}, {"power", curve.Number("power")}}};
}

// It is read as its state in a checkpoint would be.
void TakeScheduler(const Json& link, R r) {
  if (r.rule().kind.empty()) Refuse(Invalid("it must come after the optimizer."));
  const Json options = {{"lr", r.group.rate.base}};
  const Json state = NewSchedulerState(link, Json::array({options}));
  const Spec schedule = InCommonTerms(ReadScheduler(state, options, 0).rate.schedules.at(0), r);
  // One that goes straight to a value cannot follow another.
  if (!r.has_constant_rate() && schedule.kind != "exponential")
    Refuse(Unsupported("it follows another schedule, and no other framework can combine the two."));
  r.group.rate.schedules.push_back(schedule);
}

void TakeClipping(const StockClass& type, Config& c, R r) {
  if (r.steps.emplace_back(type.Read(c)).settings.erase("epsilon") == 0) return;
  if (c.Number("norm_type", 2) != 2) Refuse(Unsupported("no other framework clips by a norm other than L2."));
  r.Differs("clip_grad_norm_: torch adds 1e-6 to the norm, and the target does not");
}

void TakeGradScaler(Config& c, R r) {
  c.Ignore({"device"});
  if (c.Number("growth_factor", 2) != 2 || c.Number("backoff_factor", 0.5) != 0.5)
    r.Differs("GradScaler: the target only doubles and halves its scale");
  r.loss_scale = {.scale = c.Number("init_scale", 65536), .growth_steps = c.Count("growth_interval", 2000)};
}

void TakeLink(const std::string& name, const Json& link, R r) {
  if (const OptimizerClass* type = FindOptimizerClass(name); type && type->converts)
    return TakeOptimizer(*type, Member(link, "kwargs"), r);
  const std::string own = name.starts_with("torch.") ? name.substr(name.rfind('.') + 1) : "";
  std::string schedulers;
  for (const SchedulerClass& type : SchedulerClasses()) {
    if (type.arguments.empty()) continue;
    if (type.name == own) return TakeScheduler(link, r);
    absl::StrAppend(&schedulers, type.name, ", ");
  }
  Config config(Member(link, "kwargs"));
  if (const StockClass* type = FindEntry(ClippingFunctions(), own)) {
    TakeClipping(*type, config, r);
  } else if (own == "GradScaler") {
    TakeGradScaler(config, r);
  } else {
    Refuse(Unsupported("no other framework has it. Besides optimizers, these of torch convert: ", schedulers,
                       EntryNames(ClippingFunctions()), ", GradScaler."));
  }
  config.Finish();
}

}  // namespace

Recipe ReadConfig(const Json& chain) {
  Recipe recipe;
  for (const Json& link : chain) {
    const std::string name = TextMember(link, "name");
    At(name, [&] { TakeLink(name, link, recipe); });
  }
  if (recipe.rule().kind.empty())
    Refuse(Invalid("'chain' must list an optimizer, such as {\"name\": \"torch.optim.SGD\", \"kwargs\": {}}."));
  return recipe;
}

}  // namespace onnx_resume::torch
