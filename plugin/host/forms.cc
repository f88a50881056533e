#include "plugin/host/forms.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cmath>

#include "base/refusal.h"
#include "converters/assemble/revise.h"
#include "converters/torch/stock_layout.h"
#include "onnx_ext/run/adopt.h"
#include "onnx_ext/run/run_file.h"
#include "optimizers/custom_rule.h"
#include "optimizers/spec_text.h"

namespace onnx_resume {
namespace {

bool HasFixedRate(const Group& group) { return group.rate.schedules.empty() && group.rate.base != 0; }

// Without the settings that only round in another way, only say how a slot starts, or have nothing to act on.
Spec Essential(Spec spec) {
  spec = WithDefaults(std::move(spec));
  if (spec.kind == kCustomRule) return spec;
  for (const char* key : {"double_scalars", "by_reciprocal", "initial_accumulator", "initial_rate"})
    spec.settings.erase(key);
  if (!spec.Is("amsgrad", true)) spec.settings.erase("amsgrad_of");
  if (!spec.Has("momentum")) spec.settings.erase("rate_in_buffer");
  // PyTorch adds 1e-6 to the norm.
  if (spec.kind.starts_with("clip") && spec.NumberOr("epsilon", 0) <= 1e-5 * spec.NumberOr("limit", 0))
    spec.settings.erase("epsilon");
  return spec;
}

bool IsSameSetting(const Setting& a, const Setting& b) {
  const auto* first = std::get_if<double>(&a);
  const auto* second = std::get_if<double>(&b);
  return first && second ? static_cast<float>(*first) == static_cast<float>(*second) : a == b;
}

std::string KindText(const Spec& spec) { return spec.kind == kCustomRule ? spec.Text("name") : spec.kind; }

class Adapter {
 public:
  explicit Adapter(const std::vector<Capability>& capabilities) : capabilities_(capabilities) {}

  // Returns whether anything has changed.
  bool Adapt(Run& run) {
    RequirePlainRun(run);
    for (Optimizer& optimizer : run.optimizers) {
      for (const Spec& step : optimizer.steps) Note(optimizer.name, Differences(step));
      for (Group& group : optimizer.groups) {
        AdaptDecay(group);
        AdaptRule(group, run);
        CheckSchedules(group);
        if (group.maximize && !Has("maximize")) Note(group.name, {"the run maximizes its loss"});
      }
    }
    for (const Parameter& weight : run.parameters) {
      if (weight.constraint) Note(weight.name, Differences(*weight.constraint));
    }
    RequireNoDifference(differences_, "Add that to the host and to its list, or step the run with a trainer.");
    return has_changed_;
  }

 private:
  bool Has(std::string_view kind) const {
    return std::ranges::any_of(capabilities_, [&](const Capability& each) { return each.fixed.kind == kind; });
  }

  void Note(const std::string& place, const Strings& differences) {
    for (const std::string& difference : differences) differences_.push_back(place + ": " + difference);
  }

  // From the closest capability.
  Strings Differences(const Spec& spec) const {
    std::optional<Strings> fewest;
    for (const auto& [fixed, free] : capabilities_) {
      if (fixed.kind != spec.kind) continue;
      Spec in_host = fixed;
      for (const auto& [key, setting] : spec.settings) {
        const DeclaredSetting* declared = FindDeclared(spec.kind, key);
        if (free.contains(key) || !declared || declared->absence == DeclaredSetting::Absence::kRequired)
          in_host.settings.emplace(key, setting);
      }
      if (Strings found = HowHostDiffers(spec, in_host); !fewest || found.size() < fewest->size())
        fewest = std::move(found);
    }
    return fewest.value_or(Strings{absl::StrCat("the run has ", KindText(spec), ", which the host does not list")});
  }

  void AdaptDecay(Group& group) {
    for (const std::optional<WeightDecay>& decay : FormsOfDecay(group)) {
      if (decay && !Has(decay->kind)) continue;
      has_changed_ |= std::exchange(group.decay, decay) != decay;
      return;
    }
    Note(group.name, {absl::StrCat("the run has the weight decay ", group.decay.value_or(WeightDecay()).kind,
                                   ", which the host does not list")});
  }

  void AdaptRule(Group& group, Run& run) {
    for (const RuleForm& form : FormsOfRule(group)) {
      if (!Differences(form.rule).empty()) continue;
      has_changed_ |= std::exchange(group.rule, form.rule) != form.rule;
      for (const size_t index : group.parameters) form.MoveSlots(run.parameters[index]);
      return;
    }
    Note(group.name, Differences(group.rule));
  }

  void CheckSchedules(const Group& group) {
    if ((!group.scheduled_settings.empty() || (group.decay && !group.decay->amount.schedules.empty())) &&
        !Has("scheduled_settings"))
      Note(group.name, {"the run schedules its weight decay or a hyperparameter, as with `scheduled_settings`"});
    if (Has("any_schedule") || group.rate.schedules.empty()) return;
    if (group.clock != Clock{} || group.rate.known_before)
      Note(group.name, {"the run's schedule has its own step counter or an end, as with `any_schedule`"});
    for (const Spec& schedule : group.rate.schedules) Note(group.name, Differences(schedule));
  }

  const std::vector<Capability>& capabilities_;
  Strings differences_;
  bool has_changed_ = false;
};

}  // namespace

void RuleForm::MoveSlots(Parameter& parameter) const {
  if (rule.kind == "sgd") parameter.slots.erase("momentum");
  if (rule.kind == "momentum" && !parameter.slots.contains("momentum"))
    parameter.slots["momentum"] = Tensor::Filled(parameter.value.dtype(), parameter.value.shape(), 0);
  if (!slot.empty()) parameter.slots.at(slot) = parameter.slots.at(slot).Affine(factor, addend);
}

std::vector<RuleForm> FormsOfRule(const Group& group) {
  const Spec& rule = group.rule;
  std::vector<RuleForm> forms = {{rule}};
  const auto with = [&](const std::map<std::string, Setting>& settings) {
    Spec other = rule;
    for (const auto& [key, setting] : settings) other.settings[key] = setting;
    return other;
  };
  if (FindDeclared(rule.kind, "rate_in_buffer") && rule.Has("momentum") && HasFixedRate(group)) {
    const bool holds_rate = rule.Flag("rate_in_buffer");
    const double rate = rule.kind == "momentum" ? -group.rate.base : group.rate.base;
    forms.push_back({with({{"rate_in_buffer", !holds_rate}}), "momentum", holds_rate ? 1 / rate : rate});
  }
  if (rule.kind == "adagrad" && rule.Is("epsilon_at", "inside"))
    forms.push_back({with({{"epsilon_at", "outside"}, {"epsilon", 0.0}}), "accumulator", 1, rule.Number("epsilon")});
  if (rule.kind == "momentum" && rule.Number("momentum") == 0 && rule.Number("dampening") == 0 &&
      group.scheduled_settings.empty())
    forms.push_back({{"sgd"}});
  for (const bool holds_rate : {false, true}) {
    if (rule.kind == "sgd") forms.push_back({{"momentum", {{"momentum", 0.0}, {"rate_in_buffer", holds_rate}}}});
  }
  return forms;
}

std::vector<std::optional<WeightDecay>> FormsOfDecay(const Group& group) {
  std::vector<std::optional<WeightDecay>> forms = {group.decay};
  if (!group.decay || !group.decay->amount.schedules.empty()) return forms;
  const auto& [kind, amount] = *group.decay;
  if (amount.base == 0) forms.emplace_back();
  // Without momentum, what is added to the gradient is simply taken from the weight.
  const bool is_sgd = group.rule.kind == "sgd";
  for (const std::string other : {"coupled", "rate_scaled", "plain"}) {
    const bool converts = (kind == "plain") != (other == "plain");
    if (other == kind || (converts && !HasFixedRate(group)) || (!is_sgd && (kind == "coupled" || other == "coupled")))
      continue;
    const double factor = !converts ? 1 : other == "plain" ? group.rate.base : 1 / group.rate.base;
    forms.emplace_back(WeightDecay{other, {amount.base * factor}});
  }
  return forms;
}

Strings HowHostDiffers(Spec in_run, Spec in_host) {
  if (KindText(in_run) != KindText(in_host))
    return {absl::StrCat("the run has ", KindText(in_run), ", and the host ", KindText(in_host))};
  const std::string kind = KindText(in_run);
  const std::array specs = {Essential(std::move(in_run)), Essential(std::move(in_host))};
  std::set<std::string> keys;
  for (const Spec& spec : specs) {
    for (const auto& [key, setting] : spec.settings) keys.insert(key);
  }
  Strings differences;
  for (const std::string& key : keys) {
    std::array<Setting, 2> values = {"not set", "not set"};
    for (size_t side = 0; side < 2; ++side) {
      if (const auto found = specs[side].settings.find(key); found != specs[side].settings.end())
        values[side] = found->second;
    }
    if (IsSameSetting(values[0], values[1])) continue;
    differences.push_back(specs[0].kind == kCustomRule && FindDeclared(kCustomRule, key)
                              ? absl::StrCat("the run has another text for the `", key, "` of ", kind)
                              : absl::StrCat("`", key, "` of ", kind, " is ", TextOf(values[0]), " in the run and ",
                                             TextOf(values[1]), " in the host"));
  }
  return differences;
}

void RequireNoDifference(const Strings& differences, std::string_view remedy) {
  constexpr size_t kMostShown = 12;
  if (differences.empty()) return;
  Strings shown(differences.begin(), differences.begin() + std::min(differences.size(), kMostShown));
  if (differences.size() > kMostShown) shown.push_back(absl::StrCat("and ", differences.size() - kMostShown, " more"));
  Refuse(Unsupported("the host would train differently from the run:\n    ", absl::StrJoin(shown, "\n    "), "\n  ",
                     remedy));
}

void RequirePlainRun(const Run& run) {
  if (!torch::PlateauState(run).is_null()) {
    Refuse(
        Unsupported("the run is under ReduceLROnPlateau, which a host cannot take over. Export it with "
                    "schedule=\"hold\" to keep the current learning rate."));
  }
  for (const Parameter& weight : run.parameters) {
    if (!weight.sparse_rows && weight.missed_updates == 0) continue;
    Refuse(Unsupported("a host cannot take over ", weight.name, ", since ",
                       weight.sparse_rows ? "the run updates it row by row"
                                          : "it has missed some updates, so it has its own step count",
                       ". Step the run with a trainer."));
  }
}

Model InFormsOfHost(const Model& file, const std::vector<Capability>& capabilities) {
  Model model = Adopted(file);
  Run adapted = DescribeRun(model);
  RequireRulesSayAll(model, adapted);
  if (!Adapter(capabilities).Adapt(adapted)) return model;
  return Revise(model, model, Json(), [&](Config&, Run& run) { run = adapted; });
}

}  // namespace onnx_resume
