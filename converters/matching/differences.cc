#include "converters/matching/differences.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>

#include "base/refusal.h"
#include "onnx_ext/graph/noise.h"
#include "optimizers/spec_text.h"

namespace onnx_resume {
namespace {

constexpr const char* kNone = "none";

// The shortest text that tells it from every other float.
std::string FloatText(double number) {
  std::array<char, 32> text{};
  const float narrow = static_cast<float>(number) + 0;  // Adding 0 removes the sign of a zero.
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), narrow, std::chars_format::general).ptr};
}

std::string SettingText(const Spec& spec, const std::string& key) {
  const auto found = spec.settings.find(key);
  if (found == spec.settings.end()) return kNone;
  const auto* number = std::get_if<double>(&found->second);
  return number ? FloatText(*number) : TextOf(found->second);
}

template <typename Map>
std::set<std::string> KeysOf(const Map& a, const Map& b) {
  std::set<std::string> keys;
  for (const Map* map : {&a, &b}) {
    for (const auto& entry : *map) keys.insert(entry.first);
  }
  return keys;
}

struct Place {
  const Optimizer* optimizer = nullptr;
  const Group* group = nullptr;
};

std::map<const Parameter*, Place> PlacesOf(const Run& run) {
  std::map<const Parameter*, Place> places;
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Group& group : optimizer.groups) {
      for (const size_t index : group.parameters) places[&run.parameters[index]] = {&optimizer, &group};
    }
  }
  return places;
}

// Weights are moved from one run's layout to the other's, and `swapped` says that the first is the user's B.
class Comparison {
 public:
  Comparison(const DescribedRun& a, const DescribedRun& b, double tolerance, bool swapped)
      : a_(a), b_(b), tolerance_(tolerance), swapped_(swapped) {}

  std::vector<Difference> Compare() && {
    const std::vector<Counterpart> pairs = Counterparts(a_, b_);
    if (BothHaveOptimizers()) Counters();
    Optimizers(pairs);
    std::set<const Parameter*> paired;
    for (const Counterpart& pair : pairs) {
      paired.insert({pair.original, pair.other});
      if (pair.other) Weights(pair.moved, *pair.other);
    }
    for (const DescribedRun* side : {&a_, &b_}) {
      for (const Parameter& parameter : side->run.parameters) {
        if (!paired.contains(&parameter))
          Tensors(parameter.name, side == &a_ ? &parameter.value : nullptr, side == &a_ ? nullptr : &parameter.value);
      }
    }
    return std::move(found_);
  }

 private:
  // Returns whether they are the same.
  bool Same(const std::string& subject, const absl::AlphaNum& a, const absl::AlphaNum& b) {
    if (a.Piece() == b.Piece()) return true;
    found_.push_back({subject, std::string((swapped_ ? b : a).Piece()), std::string((swapped_ ? a : b).Piece())});
    return false;
  }

  std::string Both(const std::string& a, const std::string& b) const {
    return a == b ? a : absl::StrCat(swapped_ ? b : a, " = ", swapped_ ? a : b);
  }

  void Counters() {
    Same("step", a_.run.step, b_.run.step);
    const auto scale = [](const Run& run) {
      if (!run.loss_scale) return Spec{kNone};
      const LossScale& own = *run.loss_scale;
      if (own.growth_steps == 0) return Spec{"static", {{"scale", own.scale}}};
      return Spec{"dynamic",
                  {{"scale", own.scale},
                   {"growth_steps", own.growth_steps},
                   {"good_steps", own.good_steps},
                   {"minimum", own.minimum},
                   {"count_skipped_steps", own.count_skipped_steps},
                   {"growth_factor", own.growth_factor},
                   {"backoff_factor", own.backoff_factor}}};
    };
    std::array<StateTensors, 2> shared;
    for (const DescribedRun* side : {&a_, &b_}) {
      for (const auto& [name, tensor] : SharedState(side->run)) shared[side == &b_][name] = tensor;
    }
    for (const std::string& name : KeysOf(shared[0], shared[1]))
      Tensors(name, shared[0].contains(name) ? &shared[0][name] : nullptr,
              shared[1].contains(name) ? &shared[1][name] : nullptr);
    Specs("loss scale", scale(a_.run), scale(b_.run));
    const auto first = InitializersOf(a_.model);
    const auto second = InitializersOf(b_.model);
    for (const char* name : {kSeedName, kNoiseActiveName}) {
      if (first.contains(name) && second.contains(name))
        Same(name, first.at(name)->ToInts().at(0), second.at(name)->ToInts().at(0));
    }
  }

  void Specs(const std::string& subject, Spec a, Spec b) {
    if (a.kind != b.kind) return static_cast<void>(Same(subject, TextOf(a), TextOf(b)));
    a = WithDefaults(std::move(a));
    b = WithDefaults(std::move(b));
    for (const std::string& key : KeysOf(a.settings, b.settings)) {
      const DeclaredSetting* declared = FindDeclared(a.kind, key);
      const bool is_list = declared && std::holds_alternative<std::vector<double>>(declared->value);
      const std::vector<double> first = is_list ? a.Numbers(key) : std::vector<double>();
      const std::vector<double> second = is_list ? b.Numbers(key) : std::vector<double>();
      const std::string setting = absl::StrCat(subject, " ", a.kind, " ", key);
      if (first.empty() || first.size() != second.size()) {
        Same(setting, SettingText(a, key), SettingText(b, key));
        continue;
      }
      const size_t at = std::ranges::mismatch(first, second, {}, FloatText, FloatText).in1 - first.begin();
      if (at < first.size()) Same(absl::StrCat(setting, "[", at, "]"), FloatText(first[at]), FloatText(second[at]));
    }
  }

  void Lists(const std::string& subject, const std::vector<Spec>& a, const std::vector<Spec>& b) {
    const auto text = [](const std::vector<Spec>& specs) {
      const auto append = [](std::string* all, const Spec& spec) { *all += TextOf(spec); };
      return specs.empty() ? kNone : absl::StrJoin(specs, ", ", append);
    };
    if (a.size() != b.size()) return static_cast<void>(Same(subject, text(a), text(b)));
    for (size_t i = 0; i < a.size(); ++i) Specs(subject, a[i], b[i]);
  }

  void Numbers(const std::string& subject, const Scheduled& a, const Scheduled& b) {
    Same(subject, FloatText(a.base), FloatText(b.base));
    Lists(subject + " schedule", a.schedules, b.schedules);
  }

  void Groups(const Group& a, const Group& b) {
    const std::string name = Both(a.name, b.name) + ": ";
    std::array rules = {a.rule, b.rule};
    // A setting that has a schedule is in the rule with the value that it had at the export.
    for (const std::string& key : KeysOf(a.scheduled_settings, b.scheduled_settings)) {
      for (Spec& rule : rules) rule.settings.erase(key);
    }
    Specs(name + "rule", rules[0], rules[1]);
    Same(name + "direction", a.maximize ? "maximize" : "minimize", b.maximize ? "maximize" : "minimize");
    Numbers(name + "rate", a.rate, b.rate);
    const auto decay = [](const Group& group) {
      return group.decay ? absl::StrCat(group.decay->kind, " ", TextOf(group.decay->amount)) : kNone;
    };
    if (a.decay && b.decay && a.decay->kind == b.decay->kind) {
      Numbers(name + "weight decay", a.decay->amount, b.decay->amount);
    } else {
      Same(name + "weight decay", decay(a), decay(b));
    }
    for (const std::string& key : KeysOf(a.scheduled_settings, b.scheduled_settings)) {
      const auto of = [&](const Group& group) {
        if (group.scheduled_settings.contains(key)) return group.scheduled_settings.at(key);
        const auto held = group.rule.settings.find(key);
        const auto* number = held == group.rule.settings.end() ? nullptr : std::get_if<double>(&held->second);
        return Scheduled{number ? *number : 0};
      };
      Numbers(name + key, of(a), of(b));
    }
    const auto clock = [](const Clock& own) {
      return absl::StrFormat("(%s * %d + %d) / %d", own.counts_batches ? "step" : "count", own.stride, own.offset,
                             own.period);
    };
    Same(name + "the schedules follow", clock(a.clock), clock(b.clock));
  }

  // Optimizers and groups are compared where they have a weight in common.
  void Optimizers(const std::vector<Counterpart>& pairs) {
    const auto rules = [](const Run& run) {
      std::set<std::string> kinds;
      for (const Optimizer& optimizer : run.optimizers) {
        for (const Group& group : optimizer.groups) kinds.insert(group.rule.kind);
      }
      return kinds.empty() ? kNone : absl::StrJoin(kinds, ", ");
    };
    if (pairs.empty() || !BothHaveOptimizers())
      return static_cast<void>(Same("optimizer", rules(a_.run), rules(b_.run)));
    auto first = PlacesOf(a_.run);
    auto second = PlacesOf(b_.run);
    std::set<std::pair<const void*, const void*>> compared;
    for (const Counterpart& pair : pairs) {
      const Place a = first[pair.original];
      const Place b = second[pair.other];
      if (pair.other)
        Same(Both(pair.moved.name, pair.other->name), a.group ? "trained" : "not trained",
             b.group ? "trained" : "not trained");
      if (!a.group || !b.group) continue;
      if (compared.emplace(a.optimizer, b.optimizer).second) {
        const std::string name = Both(a.optimizer->name, b.optimizer->name) + ": ";
        Same(name + "count", a.optimizer->count, b.optimizer->count);
        Lists(name + "with", a.optimizer->steps, b.optimizer->steps);
      }
      if (compared.emplace(a.group, b.group).second) Groups(*a.group, *b.group);
    }
  }

  bool BothHaveOptimizers() const { return !a_.run.optimizers.empty() && !b_.run.optimizers.empty(); }

  void Tensors(const std::string& subject, const Tensor* a, const Tensor* b) {
    Same(subject, a ? TypeText(*a) : kNone, b ? TypeText(*b) : kNone);
    if (!a || !b || a->shape() != b->shape()) return;
    const Gap gap = At(subject, [&] { return GapBetween(*a, *b); });
    if (gap.relative() > tolerance_) found_.push_back({.subject = subject, .gap = gap, .elements = a->count()});
  }

  void Weights(const Parameter& a, const Parameter& b) {
    const std::string name = Both(a.name, b.name);
    Tensors(name, &a.value, &b.value);
    if (!BothHaveOptimizers()) return;
    for (const std::string& slot : KeysOf(a.slots, b.slots)) {
      Tensors(Both(SlotName(a, slot), SlotName(b, slot)), a.slots.contains(slot) ? &a.slots.at(slot) : nullptr,
              b.slots.contains(slot) ? &b.slots.at(slot) : nullptr);
    }
    Same(name + ": missed updates", a.missed_updates, b.missed_updates);
    Specs(name + ": constraint", a.constraint.value_or(Spec{kNone}), b.constraint.value_or(Spec{kNone}));
    // Only a graph shows which weights are tables.
    if (a_.model.graph.outputs.empty() || b_.model.graph.outputs.empty()) return;
    const auto rows = [](const Parameter& parameter) {
      const SparseRows own = parameter.sparse_rows.value_or(SparseRows{});
      return Spec{"rows",
                  {{"square_before_sum", own.square_before_sum},
                   {"freeze_weights", own.freeze_weights},
                   {"freeze_slots", own.freeze_slots},
                   {"freeze_decay", own.freeze_decay}}};
    };
    Specs(name + ": sparse", rows(a), rows(b));
  }

  const DescribedRun& a_;
  const DescribedRun& b_;
  double tolerance_;
  bool swapped_;
  std::vector<Difference> found_;
};

}  // namespace

std::vector<Difference> Differences(const DescribedRun& a, const DescribedRun& b, double tolerance) {
  // A graph shows which matrix follows a flattened image.
  const bool swapped = a.model.graph.outputs.empty() && !b.model.graph.outputs.empty();
  return Comparison(swapped ? b : a, swapped ? a : b, tolerance, swapped).Compare();
}

}  // namespace onnx_resume
