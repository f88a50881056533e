#include "converters/torch/optimizer/numbering.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "base/refusal.h"
#include "converters/config/options.h"

namespace onnx_resume::torch {
namespace {

constexpr const char* kRemedy =
    "List the optimizer's parameters in its order with --param-names, or make it from model.named_parameters() so that "
    "it saves them. "
    "If some weights were left out of it, --freeze may be enough; if the groups differ in weight decay, --no-decay.";

// Each group is a subsequence of the order. A entrant is certain once its earliest and its latest place are the same,
// which may in turn leave only one place for a entrant of another group.
class Matcher {
 public:
  Matcher(const std::vector<Entrant*>& entrants, const std::vector<size_t>& order, const Candidates& candidates)
      : order_(order), candidates_(candidates), owners_(order.size()) {
    for (Entrant* entrant : entrants)
      groups_[candidates.groups_follow_each_other ? 0 : entrant->group].push_back({entrant});
  }

  // Returns false if there is no way at all.
  bool Solve() {
    for (bool progress = true; progress;) {
      progress = false;
      for (auto& [number, places] : groups_) {
        if (!Sweep(places)) return false;
        for (Place& place : places) {
          if (place.certain || place.earliest != place.latest) continue;
          place.certain = progress = true;
          owners_[place.earliest] = place.entrant;
        }
      }
    }
    return true;
  }

  void Assign() {
    for (auto& [number, places] : groups_) {
      for (const Place& place : places) {
        if (place.entrant->trained && !place.certain) RefuseAmbiguous(place, &place - places.data());
      }
    }
    for (size_t at = 0; at < order_.size(); ++at) {
      if (owners_[at]) owners_[at]->weight = order_[at];
    }
  }

 private:
  struct Place {
    Entrant* entrant;
    int64_t earliest = 0;
    int64_t latest = 0;
    bool certain = false;
  };

  bool Fits(const Place& place, int64_t at) const {
    if (place.certain || owners_[at]) return owners_[at] == place.entrant;
    const Entrant& entrant = *place.entrant;
    return (!entrant.shape || entrant.shape == candidates_.weights[order_[at]].value.shape()) &&
           (!candidates_.may_belong || candidates_.may_belong(entrant.group, order_[at]));
  }

  bool Sweep(std::vector<Place>& places) const {
    int64_t at = 0;
    for (Place& place : places) {
      while (at < std::ssize(order_) && !Fits(place, at)) ++at;
      if (at == std::ssize(order_)) return false;
      place.earliest = at++;
    }
    at = std::ssize(order_) - 1;
    for (Place& place : std::views::reverse(places)) {
      while (!Fits(place, at)) --at;
      place.latest = at--;
    }
    return true;
  }

  [[noreturn]] void RefuseAmbiguous(const Place& place, int64_t position) const {
    Strings names;
    for (int64_t at = place.earliest; at <= place.latest; ++at) {
      if (Fits(place, at)) names.push_back(candidates_.weights[order_[at]].names[0]);
    }
    Refuse(Invalid("the binding is ambiguous: the optimizer only numbers its parameters, and ",
                   candidates_.from_graph ? "one" : absl::StrCat("parameter ", position), " of group ",
                   place.entrant->group, " may be any of ", SomeOf(names), ". ", kRemedy));
  }

  const std::vector<size_t>& order_;
  const Candidates& candidates_;
  std::vector<Entrant*> owners_;
  std::map<size_t, std::vector<Place>> groups_;
};

struct ShapeClass {
  std::vector<Entrant*> entrants;
  std::vector<size_t> order;
};

// Entrants whose slots show no shape are together, with the weights that no other entrant could have.
std::map<std::optional<Shape>, ShapeClass> ByShape(std::vector<Entrant>& entrants, const Candidates& candidates) {
  std::map<std::optional<Shape>, ShapeClass> classes;
  for (Entrant& entrant : entrants) {
    if (entrant.trained) classes[entrant.shape].entrants.push_back(&entrant);
  }
  for (const size_t weight : candidates.order) {
    const Shape& shape = candidates.weights[weight].value.shape();
    classes[classes.contains(shape) ? std::optional(shape) : std::nullopt].order.push_back(weight);
  }
  return classes;
}

void SolveAlone(const std::optional<Shape>& shape, const ShapeClass& alike, const Candidates& candidates) {
  Matcher matcher(alike.entrants, alike.order, candidates);
  if (!matcher.Solve()) {
    Refuse(Invalid("the optimizer has ", alike.entrants.size(), " parameters",
                   shape ? " of the shape " + ShapeText(*shape) : "", ", and the model has ", alike.order.size(),
                   " that fit. If the optimizer belongs to another model, leave it out with --ignore-key. If it also "
                   "trains tensors outside the model, save those too."));
  }
  const bool doubtful = !candidates.from_graph ||
                        std::ranges::any_of(alike.order, [&](size_t weight) { return candidates.doubtful[weight]; });
  std::set<size_t> groups;
  for (const Entrant* entrant : alike.entrants) groups.insert(entrant->group);
  const bool repeated = groups.size() < alike.entrants.size();
  // Another order would give each group the same weights.
  const auto has_one_group = [&](size_t weight) {
    return std::ranges::count_if(groups, [&](size_t group) {
             return !candidates.may_belong || candidates.may_belong(group, weight);
           }) == 1;
  };
  if (doubtful && shape && repeated && candidates.from_graph && candidates.leave_open &&
      alike.entrants.size() == alike.order.size() && std::ranges::all_of(alike.order, has_one_group)) {
    candidates.leave_open();
  } else if (doubtful && shape && (repeated || (!candidates.from_graph && alike.order.size() > 1))) {
    Strings names;
    for (const size_t weight : alike.order) names.push_back(candidates.weights[weight].names[0]);
    Refuse(Invalid("the binding is ambiguous: ", SomeOf(names), " have one shape, and ",
                   candidates.from_graph ? "neither the weights' file nor this graph keeps their order. Export the "
                                           "graph with do_constant_folding=False or optimize=False. "
                                         : "the optimizer does not list its parameters in the model's order. ",
                   kRemedy));
  }
  matcher.Assign();
}

}  // namespace

bool NumberEntrants(std::vector<Entrant>& entrants, const Candidates& candidates) {
  const auto classes = ByShape(entrants, candidates);
  std::vector<Entrant*> all;
  for (Entrant& entrant : entrants) all.push_back(&entrant);
  if (Matcher matcher(all, candidates.order, candidates); !candidates.from_graph && matcher.Solve()) {
    matcher.Assign();
  } else {
    for (const auto& [shape, alike] : classes) SolveAlone(shape, alike, candidates);
  }
  return std::ranges::any_of(classes,
                             [](const auto& entry) { return entry.first && entry.second.entrants.size() > 1; });
}

}  // namespace onnx_resume::torch
