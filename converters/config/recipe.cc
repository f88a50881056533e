#include "converters/config/recipe.h"

#include <absl/strings/substitute.h>

#include <algorithm>

#include "optimizers/spec_text.h"

namespace onnx_resume {
namespace {

// How a target differs that has `theirs` in place of the setting.
std::string DifferenceIn(const Spec& spec, const std::string& key, const std::optional<Setting>& theirs) {
  static const std::map<std::string, std::string> places = {{"raw", "to the root before bias correction"},
                                                            {"corrected", "to the root after bias correction"},
                                                            {"inside", "under the root"},
                                                            {"outside", "outside the root"},
                                                            {"denominator", "to the denominator"},
                                                            {"max", "inside the running maximum"},
                                                            {"square", "to the squared gradient"},
                                                            {"floor", "as a floor"}};
  if (!theirs || theirs == Setting(0.0) || (theirs == Setting(false) && key != "rate_in_buffer"))
    return key + ": $0 has none, so it is left out";
  if (key == "epsilon_at")
    return absl::StrCat("epsilon: the source adds it ", places.at(spec.Text(key)), ", and $0 ",
                        places.at(TextOf(*theirs)));
  if (key == "rate_in_buffer") {
    return absl::StrCat("momentum: $0 applies the learning rate ", spec.Flag(key) ? "after" : "before",
                        " the momentum and the source does not, which matters under a schedule");
  }
  if (key == "amsgrad_of") return "amsgrad: $0 takes the maximum before bias correction";
  return absl::StrCat(key, ": it is fixed at ", TextOf(*theirs), " in $0");
}

}  // namespace

void Recipe::Differs(const std::string& difference) {
  if (std::ranges::count(differences, difference) == 0) differences.push_back(difference);
}

Json Recipe::Write(const StockClass& type, const Spec& spec, double* rate) {
  for (const auto& [key, theirs] : type.Unexpressed(spec)) {
    // At a constant rate, the two momenta differ by a factor.
    if (key == "rate_in_buffer" && has_constant_rate()) continue;
    Differs(
        absl::Substitute(type.caveats.contains(key) ? type.caveats.at(key) : DifferenceIn(spec, key, theirs), target));
  }
  return type.Write(spec, rate);
}

double Recipe::DecayAs(const std::string& kind) {
  if (!group.decay) return 0;
  const auto& [own, amount] = *group.decay;
  if (!amount.schedules.empty()) Differs(absl::StrCat("weight_decay: ", target, " cannot schedule it"));
  const bool converts = (own == "plain") != (kind == "plain");
  const bool couples_differently = (own == "coupled") != (kind == "coupled") && rule().kind != "sgd";
  if (couples_differently) {
    Differs(absl::StrCat("weight_decay: ", kind == "coupled" ? target : "the source", " adds it to the gradient, and ",
                         kind == "coupled" ? "the source" : target, " does not"));
  }
  if (!converts) return amount.base;
  if (!has_constant_rate() || group.rate.base == 0)
    Differs(absl::StrCat("weight_decay: in only one of the source and ", target, " does it follow the learning rate"));
  return kind == "plain" ? amount.base * group.rate.base : group.rate.base == 0 ? 0 : amount.base / group.rate.base;
}

void Recipe::Drop(std::string_view what) {
  Differs(absl::StrCat(what, ": ", target, " has no built-in equivalent with these settings, so it is left out"));
}

void Recipe::RefuseRule() const {
  Refuse(Unsupported(target, " has no built-in optimizer of the kind '", rule().kind,
                     "', even approximately. Choose another target, or resume with `onnx-resume train`."));
}

Json Call(std::string_view name, Json kwargs) {
  return {{"name", name}, {"kwargs", kwargs.is_null() ? Json::object() : std::move(kwargs)}};
}

std::vector<Group> GroupsByDecay(Group like, const std::vector<size_t>& decayed, const std::vector<size_t>& exempt) {
  std::vector<Group> groups;
  for (const std::vector<size_t>* weights : {&decayed, &exempt}) {
    like.name = groups.empty() ? "optimizer" : "optimizer/group_1";
    like.parameters = *weights;
    if (!weights->empty()) groups.push_back(like);
    like.decay.reset();
    if (like.rule.kind != "custom") like.rule.settings.erase("weight_decay");
  }
  return groups;
}

bool HasOnePlainGroup(const Run& run) {
  if (run.optimizers.size() != 1 || run.optimizers[0].groups.size() != 1) return false;
  const Optimizer& optimizer = run.optimizers[0];
  const Group& group = optimizer.groups[0];
  const bool on_own_count = group.clock.period == 1 && group.clock.stride == 1 &&
                            ScheduleCount(run, optimizer, group) == optimizer.count &&
                            !(run.loss_scale && group.clock.counts_batches);
  return !group.maximize && !group.rate.known_before && group.scheduled_settings.empty() &&
         (on_own_count || group.rate.schedules.empty()) &&
         std::ranges::none_of(run.parameters,
                              [](const Parameter& each) { return each.constraint || each.missed_updates != 0; });
}

}  // namespace onnx_resume
