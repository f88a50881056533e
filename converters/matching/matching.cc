#include "converters/matching/matching.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <list>
#include <ranges>

#include "base/refusal.h"
#include "converters/config/options.h"
#include "converters/matching/graph_uses.h"
#include "converters/matching/pieces.h"

namespace onnx_resume {
namespace {

// For each of the run's pieces, the model's.
using Pairing = std::vector<std::optional<size_t>>;

constexpr size_t kMostFlattens = 3;

std::string Dotted(std::string_view layer) {
  return absl::StrCat(".", absl::AsciiStrToLower(absl::StrReplaceAll(layer, {{"/", "."}})));
}

bool Alike(const Piece& a, const Piece& b) { return a.role == b.role && Fits(a, b); }

bool IsIn(const Piece& piece, const std::string& layer) { return std::ranges::count(piece.layer_names, layer) > 0; }

void AddNew(const Json& way, Json& ways) {
  if (std::find(ways.begin(), ways.end(), way) == ways.end()) ways.push_back(way);
}

class Matcher {
 public:
  Matcher(const DescribedWeights& run, const DescribedWeights& model, const std::optional<GraphUses>& uses)
      : run_(run), model_(model), uses_(uses) {
    // Weights stay whole unless that leaves more of them over.
    std::tie(sources_, targets_) = PiecesOf(run, model, /*split=*/true);
    const int64_t paired_in_parts = PairedElements();
    std::tie(sources_, targets_) = PiecesOf(run, model, /*split=*/false);
    if (PairedElements() < paired_in_parts) std::tie(sources_, targets_) = PiecesOf(run, model, /*split=*/true);
  }

  Json Ways(const MatchOptions& options) const {
    const Pairing given = Given(options.mapping);
    const Pairing by_name = ByName(given);
    Strings doubtful;
    const Pairing by_order = ByOrder(given, doubtful);
    const bool named = Unmatched(by_name).empty();
    if (const std::string cause = Unmatched(by_order); !named && !cause.empty()) Refuse(Invalid(cause));
    if (!options.checked) {
      if (!named && !doubtful.empty()) {
        Refuse(Invalid("the match is ambiguous: ", SomeOf(doubtful),
                       " have the same shapes, the names differ, and no output can be compared. Say which is which "
                       "with `mapping`."));
      }
      const Pairing& pairing = named ? by_name : by_order;
      if (!options.knows_channels) RequireNoFlatten(pairing);
      return Json::array({Links(pairing, FeatureMaps(pairing))});
    }
    Json ways = Json::array();
    for (const Pairing& pairing : {by_name, by_order}) {
      if (!Unmatched(pairing).empty()) continue;
      const std::map<size_t, Shape> flattened = FeatureMaps(pairing);
      // A model may move its channels itself, before it flattens.
      for (size_t kept = 0; kept < size_t{1} << std::min(flattened.size(), kMostFlattens); ++kept) {
        std::map<size_t, Shape> permuted;
        for (size_t i = 0; const auto& entry : flattened) {
          if ((kept >> std::min(i++, kMostFlattens - 1) & 1) == 0) permuted.insert(entry);
        }
        ways.push_back(Links(pairing, permuted));
      }
    }
    return ways;
  }

 private:
  int64_t PairedElements() const {
    Strings doubtful;
    const Pairing pairing = ByOrder(Pairing(sources_.size()), doubtful);
    int64_t count = 0;
    for (size_t i = 0; i < sources_.size(); ++i) count += pairing[i] ? ElementCount(sources_[i].shape) : 0;
    return count;
  }

  // Whether a piece is a dense layer's matrix, and its two models would flatten a feature map in different orders.
  bool FlattensOtherwise(const Pairing& pairing, size_t i) const {
    const Piece& source = sources_[i];
    return pairing[i] && source.usual.channels_first != targets_[pairing[i].value_or(0)].usual.channels_first &&
           source.role == Role::kWeight && source.shape.size() == 2 && source.parts != Strings{"output"};
  }

  // Those whose order differs, by the piece that multiplies each.
  std::map<size_t, Shape> FeatureMaps(const Pairing& pairing) const {
    std::map<size_t, Shape> maps;
    for (size_t i = 0; uses_ && i < sources_.size(); ++i) {
      const auto use = uses_->find(sources_[i].name);
      if (use != uses_->end() && !use->second.feature_map.empty() && FlattensOtherwise(pairing, i))
        maps[i] = use->second.feature_map;
    }
    return maps;
  }

  void RequireNoFlatten(const Pairing& pairing) const {
    bool has_matrix = false;
    bool has_convolution = false;
    for (size_t i = 0; const Piece& source : sources_) {
      has_matrix |= FlattensOtherwise(pairing, i++);
      has_convolution |= source.axes.empty() ? source.shape.size() > 2 : source.axes.find('s') != Axes::npos;
    }
    if (uses_ ? FeatureMaps(pairing).empty() : !(has_matrix && has_convolution)) return;
    Refuse(
        Invalid("the match is ambiguous: a dense layer may follow a flattened feature map, whose order differs between "
                "frameworks, and no output can be compared. "
                "Export the run with its graph, and give a model that can be called."));
  }

  Pairing Given(const Json& mapping) const {
    Pairing pairing(sources_.size());
    for (const auto& [from, given] : mapping.items()) {
      const std::string to = given;
      bool used = false;
      for (size_t i = 0; i < sources_.size(); ++i) {
        const Piece& source = sources_[i];
        if (source.name != from && !IsIn(source, from)) continue;
        std::vector<size_t> fits;
        for (size_t at = 0; at < targets_.size(); ++at) {
          const Piece& target = targets_[at];
          const bool is_meant = to == target.name ? Fits(source, target) : IsIn(target, to) && Alike(source, target);
          if (is_meant && (pairing[i] == at || std::ranges::count(pairing, at) == 0)) fits.push_back(at);
        }
        if (fits.empty() || targets_[fits[0]].parts != targets_[fits.back()].parts) continue;
        pairing[i] = fits[0];
        used = true;
      }
      if (!used)
        Refuse(Invalid("the mapping from '", from, "' to ", DumpJson(given),
                       " fits nothing. Map a weight or a layer of the run to one of the model that has its shape."));
    }
    return pairing;
  }

  // One side may have more layers around the same name.
  Pairing ByName(Pairing pairing) const {
    std::set<std::optional<size_t>> taken(pairing.begin(), pairing.end());
    const auto last_word = [](const std::string& layer) { return Dotted(layer.substr(layer.find_last_of("./") + 1)); };
    std::multimap<std::string, std::pair<size_t, std::string>> by_last_word;
    for (size_t at = 0; at < targets_.size(); ++at) {
      for (const std::string& layer : targets_[at].layer_names)
        by_last_word.emplace(last_word(layer), std::pair(at, Dotted(layer)));
    }
    for (size_t i = 0; i < sources_.size(); ++i) {
      for (const std::string& layer : sources_[i].layer_names) {
        std::set<size_t> fits;
        const std::string own = Dotted(layer);
        for (auto [entry, end] = by_last_word.equal_range(last_word(layer)); entry != end && !pairing[i]; ++entry) {
          const auto& [at, other] = entry->second;
          if (!(own.ends_with(other) || other.ends_with(own)) || taken.contains(at) ||
              !Alike(sources_[i], targets_[at]))
            continue;
          if (targets_[at].name == sources_[i].name) pairing[i] = at;
          fits.insert(at);
        }
        if (!pairing[i] && fits.size() == 1) pairing[i] = *fits.begin();
      }
      taken.insert(pairing[i]);
    }
    return pairing;
  }

  // Pieces that have the same job in their layers go first.
  Pairing ByOrder(Pairing pairing, Strings& doubtful) const {
    const std::set<std::optional<size_t>> taken(pairing.begin(), pairing.end());
    std::map<int64_t, std::list<size_t>> waiting;
    for (size_t at = 0; at < targets_.size(); ++at) {
      if (!taken.contains(at)) waiting[ElementCount(targets_[at].shape)].push_back(at);
    }
    for (const bool by_job : {true, false}) {
      for (size_t i = 0; i < sources_.size(); ++i) {
        const Piece& source = sources_[i];
        if (pairing[i] || (by_job && source.parts.empty())) continue;
        const auto fits = [&](size_t at) {
          return Alike(source, targets_[at]) && (!by_job || source.parts == targets_[at].parts);
        };
        std::list<size_t>& candidates = waiting[ElementCount(source.shape)];
        const auto found = std::ranges::find_if(candidates, fits);
        if (found == candidates.end()) continue;
        if (doubtful.empty() && std::any_of(std::next(found), candidates.end(), fits)) {
          for (const size_t at : candidates | std::views::filter(fits)) doubtful.push_back(targets_[at].name);
          doubtful.erase(std::ranges::unique(doubtful).begin(), doubtful.end());
        }
        pairing[i] = *found;
        candidates.erase(found);
      }
    }
    return pairing;
  }

  // Why the pairing will not do, or "".
  std::string Unmatched(const Pairing& pairing) const {
    for (size_t i = 0; const Piece& source : sources_) {
      const bool is_needed = source.trainable || source.role == Role::kMean || source.role == Role::kVariance;
      if (pairing[i++] || source.is_implied || !is_needed) continue;
      return absl::StrCat("the model has no weight for the run's ", source.name, " ",
                          ShapeText(run_[source.weight].shape), ". Build it with the same layers as the source.");
    }
    const std::set<std::optional<size_t>> filled(pairing.begin(), pairing.end());
    for (size_t at = 0; const Piece& target : targets_) {
      if (filled.contains(at++) || target.is_implied || !target.trainable) continue;
      return absl::StrCat("the run has no weight for the model's ", target.name, " ",
                          ShapeText(model_[target.weight].shape),
                          ". Build it with the same layers as the source, or freeze that one.");
    }
    return "";
  }

  Json Links(const Pairing& pairing, std::map<size_t, Shape> permuted) const {
    std::map<size_t, Json> terms;
    for (size_t i = 0; i < sources_.size(); ++i) {
      if (!pairing[i]) continue;
      const Piece& source = sources_[i];
      const Piece& target = targets_[pairing[i].value_or(0)];
      Json& sum = terms.try_emplace(target.weight, Json::array()).first->second;
      if (source.is_implied) continue;
      const auto [there, back] = RouteBetween(source, target, permuted[i]);
      sum.push_back({{"parameter", source.name}, {"there", there}, {"back", back}, {"shadow", target.is_implied}});
    }
    Json links = Json::array();
    for (const auto& [target, sum] : terms) links.push_back({{"target", target}, {"terms", sum}});
    return links;
  }

  const DescribedWeights& run_;
  const DescribedWeights& model_;
  const std::optional<GraphUses>& uses_;
  Pieces sources_;
  Pieces targets_;
};

}  // namespace

Json MatchWeights(DescribedWeights run, const Model& graph, DescribedWeights model, const MatchOptions& options) {
  const std::optional<GraphUses> uses = UsesInGraph(graph);
  const auto match = [&] { return Matcher(run, model, uses).Ways(options); };
  // A weight that breaks its dialect's habit may do so in both models, and be known to in only one. So both are tried.
  const absl::StatusOr<Json> by_habit = Attempt(match);
  for (DescribedWeights* side : {&run, &model}) {
    for (DescribedWeight& weight : *side) weight.usual = weight.unusual.value_or(weight.usual);
  }
  for (DescribedWeight& weight : run) {
    if (!uses || !uses->contains(weight.name)) continue;
    const GraphUse& use = uses->at(weight.name);
    if (!use.axes.empty()) weight.usual.readings = {use.axes};
    // A name such as B1 tells nothing, unless the model has it too.
    const auto has_its_name = [&](const DescribedWeight& other) {
      return other.name.ends_with(weight.name.substr(weight.name.find_last_of("./") + 1));
    };
    if (weight.role == Role::kWeight && use.role != Role::kWeight && std::ranges::none_of(model, has_its_name))
      weight.role = use.role;
  }
  Json ways = Json::array();
  for (const absl::StatusOr<Json>& found : {by_habit, Attempt(match)}) {
    for (const Json& way : found.value_or(Json::array())) AddNew(way, ways);
  }
  if (ways.empty()) Refuse(by_habit.status());
  if (!options.checked && ways.size() > 1) {
    Refuse(
        Invalid("the match is ambiguous: some matrices fit both as they are and transposed, and no output can be "
                "compared. Export the run with its graph, and give a model that can be called."));
  }
  return ways;
}

}  // namespace onnx_resume
