#include "plugin/host/restore.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cmath>

#include "base/refusal.h"
#include "onnx_ext/run/adopt.h"
#include "onnx_ext/run/run_file.h"
#include "optimizers/custom_rule.h"
#include "optimizers/future_steps.h"
#include "optimizers/schedules.h"
#include "optimizers/spec_text.h"
#include "plugin/host/forms.h"
#include "plugin/host/pairing.h"

namespace onnx_resume {
namespace {

struct Seat {
  const Run* run = nullptr;
  const Optimizer* optimizer = nullptr;
  const Group* group = nullptr;

  double ValueAhead(const Scheduled& number, int64_t ahead) const {
    return number.schedules.empty() ? number.base
                                    : ValueAt(number, ScheduleCountAhead(*run, *optimizer, *group, ahead));
  }
  Scheduled Hyperparameter(const std::string& key) const {
    const auto held = group->rule.settings.find(key);
    const auto* number = held == group->rule.settings.end() ? nullptr : std::get_if<double>(&held->second);
    return group->scheduled_settings.contains(key) ? group->scheduled_settings.at(key)
                                                   : Scheduled{number ? *number : 0};
  }
};

std::map<const Parameter*, Seat> SeatsOf(const Run& run) {
  std::map<const Parameter*, Seat> seats;
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Group& group : optimizer.groups) {
      for (const size_t index : group.parameters) seats[&run.parameters[index]] = {&run, &optimizer, &group};
    }
  }
  return seats;
}

// Two schedules may be written differently, so their values are compared.
Strings HowCurvesDiffer(std::string_view what, const Seat& a, const Scheduled& in_run, const Seat& b,
                        const Scheduled& in_host) {
  std::set<int64_t> steps = {0};
  if (!in_run.schedules.empty() || !in_host.schedules.empty()) {
    constexpr double kGrowth = 1.02;
    steps = FutureSteps(*a.run, *a.optimizer, kGrowth);
    steps.merge(FutureSteps(*b.run, *b.optimizer, kGrowth));
  }
  for (double peak = std::abs(in_run.base); const int64_t ahead : steps) {
    if (ScheduleCountAhead(*a.run, *a.optimizer, *a.group, ahead) >= in_run.known_before.value_or(INT64_MAX)) break;
    const double first = a.ValueAhead(in_run, ahead);
    const double second = b.ValueAhead(in_host, ahead);
    peak = std::max(peak, std::abs(first));
    if (std::abs(first - second) <= 1e-5 * std::abs(first) + 1e-6 * peak) continue;
    return {absl::StrCat(what, ahead > 0 ? absl::StrCat(" at step ", b.run->step + ahead) : "", " is ", first,
                         " in the run and ", second, " in the host")};
  }
  return {};
}

std::string TextOfAll(const std::vector<Spec>& specs) {
  const auto append = [](std::string* text, const Spec& spec) { *text += TextOf(spec); };
  return specs.empty() ? "none" : absl::StrJoin(specs, ", ", append);
}

Strings HowListsDiffer(std::string_view what, const std::vector<Spec>& in_run, const std::vector<Spec>& in_host) {
  if (!std::ranges::equal(in_run, in_host, {}, &Spec::kind, &Spec::kind))
    return {absl::StrCat("as ", what, ", the run has ", TextOfAll(in_run), " and the host ", TextOfAll(in_host))};
  Strings differences;
  for (size_t i = 0; i < in_run.size(); ++i)
    std::ranges::copy(HowHostDiffers(in_run[i], in_host[i]), std::back_inserter(differences));
  return differences;
}

bool CouplesWeights(const Optimizer& optimizer) {
  return !optimizer.state.empty() || std::ranges::count(optimizer.steps, "clip_global_norm", &Spec::kind) > 0;
}

class Restorer {
 public:
  Restorer(const Model& file, const HostRun& host, const Json& mapping)
      : model_(Adopted(file)), run_(DescribeRun(model_)), host_(host), own_(host.Present()) {
    RequireRulesSayAll(model_, run_);
    RequirePlainRun(run_);
    pairs_ = PairWithHost(model_, run_, host, own_, mapping);
  }

  HostState Restore() && {
    TakeOptimizers();
    for (Counterpart& pair : pairs_) TakeWeight(pair);
    RequireNoDifference(differences_, "Give the host the run's settings, or step the run with a trainer.");
    return {own_.step, std::move(tensors_)};
  }

 private:
  void Note(const std::string& place, const Strings& differences) {
    for (const std::string& difference : differences) differences_.push_back(place + ": " + difference);
  }

  // Optimizers belong together if they have a weight in common.
  void TakeOptimizers() {
    std::map<const Optimizer*, std::set<const Optimizer*>> partners;
    for (const Counterpart& pair : pairs_) {
      const Optimizer* source = seats_[pair.original].optimizer;
      const Optimizer* target = own_seats_[pair.other].optimizer;
      if (!source || !target) continue;
      partners[source].insert(target);
      partners[target].insert(source);
    }
    std::set<int64_t> unlisted_counts;
    for (Optimizer& target : own_.optimizers) {
      for (const Optimizer* source : partners[&target]) {
        if (CouplesWeights(*source) && partners[source].size() + partners[&target].size() > 2)
          Note(target.name, {"the run's optimizers have other weights, and a norm or a state is taken over all those"});
        if (source->count != (*partners[&target].begin())->count)
          Note(target.name, {"the run has its weights in optimizers that have made different numbers of updates"});
        Note(target.name, HowListsDiffer("clipping and other transforms", source->steps, target.steps));
        target.count = source->count;
        for (const auto& [key, tensor] : source->state) tensors_.push_back({StateName(target.name, key), tensor});
      }
      if (host_.ListsCountOf(target)) {
        tensors_.push_back({CountName(target), Tensor::FromInts({}, {&target.count, 1})});
      } else if (!partners[&target].empty()) {
        unlisted_counts.insert(target.count);
      }
    }
    if (unlisted_counts.size() > 1)
      Refuse(Invalid("the run's optimizers have made different numbers of updates. List the \"count\" of each."));
    own_.step = unlisted_counts.empty() ? run_.step : *unlisted_counts.begin();
  }

  void CompareDecays(const Seat& a, const Seat& b) {
    const WeightDecay none{"none", {0}};
    const WeightDecay in_host = b.group->decay.value_or(none);
    const WeightDecay in_run = a.group->decay.value_or(none);
    for (const std::optional<WeightDecay>& form : FormsOfDecay(*a.group)) {
      const WeightDecay decay = form.value_or(none);
      if (decay.kind == in_host.kind || decay.amount == none.amount)
        return Note(b.group->name, HowCurvesDiffer("the weight decay", a, decay.amount, b, in_host.amount));
    }
    Note(b.group->name,
         {absl::StrCat("the weight decay is ", in_run.kind, " in the run and ", in_host.kind, " in the host")});
  }

  // Returns the form of the run's rule that the host has.
  RuleForm CompareGroups(const Seat& a, const Seat& b) {
    const std::string& name = b.group->name;
    Note(name, HowCurvesDiffer("the learning rate", a, a.group->rate, b, b.group->rate));
    CompareDecays(a, b);
    if (a.group->maximize != b.group->maximize) Note(name, {"only one of the run and the host maximizes its loss"});
    std::map<std::string, Scheduled> scheduled = a.group->scheduled_settings;
    scheduled.insert(b.group->scheduled_settings.begin(), b.group->scheduled_settings.end());
    const auto differences = [&](Spec in_run) {
      Spec in_host = b.group->rule;
      for (const auto& [key, unused] : scheduled) in_run.settings[key] = in_host.settings[key] = 0.0;
      return HowHostDiffers(std::move(in_run), std::move(in_host));
    };
    for (const auto& [key, unused] : scheduled)
      Note(name, HowCurvesDiffer("`" + key + "`", a, a.Hyperparameter(key), b, b.Hyperparameter(key)));
    const std::vector<RuleForm> forms = FormsOfRule(*a.group);
    const auto closest =
        std::ranges::min_element(forms, {}, [&](const RuleForm& form) { return differences(form.rule).size(); });
    Note(name, differences(closest->rule));
    return *closest;
  }

  void TakeWeight(Counterpart& pair) {
    const Parameter& target = *pair.other;
    const Seat& a = seats_[pair.original];
    const Seat& b = own_seats_[pair.other];
    tensors_.push_back({target.name, pair.moved.value});
    if (!a.group && !b.group) return;
    if (!a.group || !b.group)
      return Note(target.name, {a.group ? "only the run trains it" : "only the host trains it"});
    const auto listed = [](const std::optional<Spec>& spec) { return spec ? std::vector{*spec} : std::vector<Spec>(); };
    Note(target.name, HowListsDiffer("constraint", listed(pair.original->constraint), listed(target.constraint)));
    const std::string& kind = a.group->rule.kind;
    const bool reads_axes = kind == "adafactor" || kind == "muon" || kind == kCustomRule || kind == kTracedRule ||
                            (target.constraint && target.constraint->Has("axes"));
    if (reads_axes && !pair.moved.value.IsSameView(pair.original->value))
      Note(target.name, {"the run has it in another layout, and its optimizer or constraint depends on that"});
    const std::pair groups(a.group, b.group);
    if (!forms_.contains(groups)) forms_.emplace(groups, CompareGroups(a, b));
    forms_.at(groups).MoveSlots(pair.moved);
    for (const auto& [slot, tensor] : pair.moved.slots) tensors_.push_back({SlotName(target, slot), tensor});
  }

  Model model_;
  Run run_;
  const HostRun& host_;
  Run own_;
  std::map<const Parameter*, Seat> seats_ = SeatsOf(run_);
  std::map<const Parameter*, Seat> own_seats_ = SeatsOf(own_);
  std::vector<Counterpart> pairs_;
  std::map<std::pair<const Group*, const Group*>, RuleForm> forms_;
  Strings differences_;
  std::vector<NamedTensor> tensors_;
};

}  // namespace

HostState StateForHost(const Model& file, const HostRun& host, const Json& mapping) {
  return Restorer(file, host, mapping).Restore();
}

}  // namespace onnx_resume
