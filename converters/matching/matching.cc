#include "converters/matching/matching.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <deque>

#include "base/refusal.h"
#include "converters/config/options.h"
#include "converters/matching/layouts.h"
#include "onnx_ext/expansion/importer.h"
#include "onnx_ext/graph/ops.h"
#include "onnx_ext/proto/onnx_tools.h"

namespace onnx_resume {
namespace {

// For each of the run's pieces, the model's.
using Pairing = std::vector<std::optional<size_t>>;

constexpr size_t kMostFlattens = 3;

// The matrices that multiply a flattened feature map, with its extents.
std::map<std::string, Shape> FlattenedInputs(Model model) {
  model.training.clear();
  model = Normalize(model);
  GraphBuilder builder(model.opsets.at(""));
  Importer importer(builder, model.graph, [](float number) { return number; }, /*dropout=*/false);
  for (const ValueInfo& input : model.graph.inputs) importer.Define(input.name, builder.Leaf(input));
  for (const NamedTensor& initializer : model.graph.initializers)
    importer.Define(initializer.name, builder.Leaf(initializer));
  importer.Run();
  Values outputs;
  for (const ValueInfo& output : model.graph.outputs) outputs.push_back(importer.Find(output.name));
  std::map<std::string, Shape> found;
  for (const int index : builder.Ancestors(outputs)) {
    const BuiltNode& node = builder.node(index);
    if (node.op != "MatMul" && node.op != "Gemm") continue;
    Value x = node.in[0];
    while (builder.ProducerOf(x) >= 0 && builder.TypeOf(x).shape == builder.TypeOf(node.in[0]).shape) {
      const BuiltNode& producer = builder.node(builder.ProducerOf(x));
      if (producer.in.empty() || !producer.in[0] || (producer.in.size() > 1 && producer.op != "Reshape")) break;
      x = producer.in[0];
    }
    const Shape map = builder.TypeOf(x).shape.value_or(Shape{});
    const Values weights = builder.LeavesOf({node.in[1]});
    if (map.size() < 3 || node.in[0].rank() != 2 || weights.size() != 1 || !IsStatic({map.begin() + 1, map.end()}))
      continue;
    if (std::ranges::count_if(map.begin() + 1, map.end(), [](int64_t extent) { return extent > 1; }) > 1)
      found[builder.NameOf(weights[0])] = {map.begin() + 1, map.end()};
  }
  return found;
}

std::string Plain(std::string_view layer) {
  return absl::StrCat(".", absl::AsciiStrToLower(absl::StrReplaceAll(layer, {{"/", "."}})));
}

class Matcher {
 public:
  Matcher(const Model& model, const Run& run, const Json& request) : model_(model), request_(request) {
    const std::string framework = run.source.framework;
    from_torch_ = framework != "keras" && framework != "optax";
    crosses_ = from_torch_ != (request.at("layout") == "torch");
    for (const Parameter& parameter : run.parameters) own_.push_back({parameter.name, parameter.value.shape()});
    trained_.resize(own_.size());
    for (const size_t index : TrainedParameters(run)) trained_[index] = true;
    for (const Json& weight : request.at("weights"))
      theirs_.push_back({TextMember(weight, "name"), weight.at("shape").get<Shape>()});
    sources_ = PiecesOf(own_);
    targets_ = PiecesOf(theirs_);
    std::set<Shape> known;
    for (const Piece& piece : from_torch_ ? sources_ : targets_) known.insert(piece.shape);
    if (crosses_) (from_torch_ ? targets_ : sources_) = PiecesInTorchLayout(from_torch_ ? theirs_ : own_, known);
  }

  Json Ways() const {
    const Pairing given = Given();
    const Pairing by_name = ByName(given);
    Strings doubtful;
    const Pairing by_order = ByOrder(given, doubtful);
    const bool named = Unmatched(by_name).empty();
    if (const std::string cause = Unmatched(by_order); !named && !cause.empty()) Refuse(Invalid(cause));
    const std::map<std::string, Shape> flattened =
        crosses_ && !model_.graph.outputs.empty() ? FlattenedInputs(model_) : std::map<std::string, Shape>();
    if (request_.at("checked") != true) {
      if (!named && !doubtful.empty()) {
        Refuse(Invalid("the match is ambiguous: ", SomeOf(doubtful),
                       " have the same shapes, the names differ, and no output can be compared. Say which is which "
                       "with `mapping`."));
      }
      RequireNoFlatten(flattened);
      return Json::array({Links(named ? by_name : by_order, {})});
    }
    Json ways = Json::array();
    std::vector<Pairing> pairings;
    if (named) pairings.push_back(by_name);
    if (Unmatched(by_order).empty() && by_order != by_name) pairings.push_back(by_order);
    for (const Pairing& pairing : pairings) {
      // A model may move its channels itself, before it flattens.
      for (size_t kept = 0; kept < size_t{1} << std::min(flattened.size(), kMostFlattens); ++kept) {
        std::map<std::string, Shape> permuted;
        for (size_t i = 0; const auto& entry : flattened) {
          if ((kept >> std::min(i++, kMostFlattens - 1) & 1) == 0) permuted.insert(entry);
        }
        ways.push_back(Links(pairing, permuted));
      }
    }
    return ways;
  }

 private:
  static bool Alike(const Piece& a, const Piece& b) { return a.role == b.role && a.shape == b.shape; }

  void RequireNoFlatten(const std::map<std::string, Shape>& flattened) const {
    const auto has_rank = [&](size_t rank) {
      return std::ranges::any_of(sources_, [&](const Piece& piece) {
        return std::min<size_t>(piece.shape.size(), 3) == rank && piece.role == "weight";
      });
    };
    if (flattened.empty() && !(crosses_ && model_.graph.outputs.empty() && has_rank(2) && has_rank(3))) return;
    Refuse(
        Invalid("the match is ambiguous: a dense layer may follow a flattened feature map, whose order differs between "
                "frameworks, and no output can be compared. "
                "Export the run with its graph, and give a model that can be called."));
  }

  Pairing Given() const {
    Pairing pairing(sources_.size());
    for (const auto& [from, to] : Member(request_, "mapping").items()) {
      bool used = false;
      for (size_t i = 0; i < sources_.size(); ++i) {
        const Piece& source = sources_[i];
        if (own_[source.weight].name != from && source.layer != from) continue;
        const auto target = std::ranges::find_if(targets_, [&](const Piece& piece) {
          return (to == theirs_[piece.weight].name && piece.shape == source.shape && !piece.is_phantom &&
                  !source.is_phantom) ||
                 (Alike(piece, source) && (to == piece.layer || to.get<std::string>() + "_l0" == piece.layer));
        });
        if (target != targets_.end()) pairing[i] = target - targets_.begin();
        used |= target != targets_.end();
      }
      if (!used)
        Refuse(Invalid("the mapping from '", from, "' to ", DumpJson(to),
                       " fits nothing. Map a weight or a layer of the run to one of the model that has its shape."));
    }
    return pairing;
  }

  // One side may have more layers around the same name.
  Pairing ByName(Pairing pairing) const {
    std::set<std::optional<size_t>> taken(pairing.begin(), pairing.end());
    std::multimap<std::tuple<std::string, std::string, Shape>, size_t> by_last;
    const auto key = [](const Piece& piece) {
      return std::tuple(Plain(piece.layer.substr(piece.layer.find_last_of("./") + 1)), piece.role, piece.shape);
    };
    for (size_t i = 0; i < targets_.size(); ++i) by_last.emplace(key(targets_[i]), i);
    for (size_t i = 0; i < sources_.size(); ++i) {
      std::vector<size_t> fits;
      const std::string own = Plain(sources_[i].layer);
      for (auto [entry, end] = by_last.equal_range(key(sources_[i])); entry != end && !pairing[i]; ++entry) {
        const std::string other = Plain(targets_[entry->second].layer);
        if (theirs_[targets_[entry->second].weight].name == own_[sources_[i].weight].name &&
            !taken.contains(entry->second))
          pairing[i] = entry->second;
        if ((own.ends_with(other) || other.ends_with(own)) && !taken.contains(entry->second))
          fits.push_back(entry->second);
      }
      if (!pairing[i] && fits.size() == 1) pairing[i] = fits[0];
      taken.insert(pairing[i]);
    }
    return pairing;
  }

  Pairing ByOrder(Pairing pairing, Strings& doubtful) const {
    const std::set<std::optional<size_t>> taken(pairing.begin(), pairing.end());
    std::map<std::pair<std::string, Shape>, std::deque<size_t>> waiting;
    for (size_t i = 0; i < targets_.size(); ++i) {
      if (!taken.contains(i)) waiting[{targets_[i].role, targets_[i].shape}].push_back(i);
    }
    for (size_t i = 0; i < sources_.size(); ++i) {
      std::deque<size_t>& alike = waiting[{sources_[i].role, sources_[i].shape}];
      if (pairing[i] || alike.empty()) continue;
      if (alike.size() > 1 && doubtful.empty()) {
        for (const size_t target : alike) doubtful.push_back(theirs_[targets_[target].weight].name);
      }
      pairing[i] = alike.front();
      alike.pop_front();
    }
    return pairing;
  }

  // Why the pairing will not do, or "".
  std::string Unmatched(const Pairing& pairing) const {
    std::vector<bool> filled(targets_.size());
    for (size_t i = 0; i < sources_.size(); ++i) {
      const Piece& source = sources_[i];
      if (const std::optional<size_t> target = pairing[i]) filled[*target] = true;
      if (!pairing[i] && !source.is_phantom &&
          (trained_[source.weight] || source.role == "mean" || source.role == "variance")) {
        return absl::StrCat("the model has no weight for the run's ", own_[source.weight].name, " ",
                            ShapeText(own_[source.weight].shape), ". Build it with the same layers as the source.");
      }
    }
    for (size_t i = 0; i < targets_.size(); ++i) {
      const size_t weight = targets_[i].weight;
      if (!filled[i] && !targets_[i].is_phantom && request_["weights"][weight].at("trainable") == true) {
        return absl::StrCat("the run has no weight for the model's ", theirs_[weight].name, " ",
                            ShapeText(theirs_[weight].shape),
                            ". Build it with the same layers as the source, or freeze that one.");
      }
    }
    return "";
  }

  // Reorders the inputs of a matrix [outputs, inputs] from one framework's flattening to the other's.
  Route Unflatten(const Shape& matrix, const Shape& map) const {
    Shape split = map;
    split.insert(split.begin(), matrix.at(0));
    Ints order = AxisRange(0, std::ssize(split));
    std::rotate(order.begin() + 1, from_torch_ ? order.begin() + 2 : order.end() - 1, order.end());
    Shape moved;
    for (const int64_t axis : order) moved.push_back(split[axis]);
    Route route;
    route.Reshape(matrix, split);
    route.Transpose(order);
    route.Reshape(moved, matrix);
    return route;
  }

  Json Links(const Pairing& pairing, const std::map<std::string, Shape>& permuted) const {
    std::map<size_t, Json> terms;
    for (size_t i = 0; i < sources_.size(); ++i) {
      if (!pairing[i]) continue;
      const Piece& source = sources_[i];
      const Piece& target = targets_[pairing[i].value_or(0)];
      Json& sum = terms.try_emplace(target.weight, Json::array()).first->second;
      if (source.is_phantom) continue;
      const std::string& name = own_[source.weight].name;
      Route route = source.route;
      if (permuted.contains(name) && source.shape.size() == 2) route.Append(Unflatten(source.shape, permuted.at(name)));
      route.Append(target.route.Reversed());
      sum.push_back({{"parameter", name}, {"there", route.there}, {"back", route.back}, {"shadow", target.is_phantom}});
    }
    Json links = Json::array();
    for (const auto& [target, sum] : terms) links.push_back({{"target", target}, {"terms", sum}});
    return links;
  }

  const Model& model_;
  const Json& request_;
  bool from_torch_ = false;
  bool crosses_ = false;
  std::vector<ListedWeight> own_;
  std::vector<ListedWeight> theirs_;
  std::vector<bool> trained_;
  std::vector<Piece> sources_;
  std::vector<Piece> targets_;
};

}  // namespace

Json MatchWeights(const Model& model, const Run& run, const Json& request) {
  return Matcher(model, run, request).Ways();
}

}  // namespace onnx_resume
