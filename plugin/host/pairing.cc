#include "plugin/host/pairing.h"

#include <algorithm>

#include "base/refusal.h"
#include "converters/match.h"
#include "converters/matching/graph_uses.h"
#include "converters/matching/matching.h"
#include "onnx_ext/run/state.h"

namespace onnx_resume {
namespace {

// What a graph shows is more certain than a habit. A host's own word stands, since its graph may transpose.
DescribedWeights WeightsWithUses(const Run& run, const Model& model) {
  DescribedWeights weights = DescribeWeights(run);
  GraphUses uses = UsesInGraph(model).value_or(GraphUses());
  for (size_t i = 0; DescribedWeight& weight : weights) {
    const GraphUse& use = uses[weight.name];
    const bool is_from_host = run.source.framework == "host";
    if (run.parameters[i++].layout.empty() && (!use.axes.empty() || (is_from_host && weight.shape.size() > 1)))
      weight.usual.readings = {use.axes};
    weight.usual.channels_first = use.channels_first.value_or(weight.usual.channels_first);
    if (is_from_host && use.role != Role::kWeight) weight.role = use.role;
  }
  return weights;
}

// Nothing unless the run has each of the host's weights under the same name, and as it lies.
std::vector<Counterpart> PairByName(const Run& run, const DescribedWeights& described, const Run& own) {
  std::map<std::string, size_t> index_of;
  for (size_t i = 0; i < run.parameters.size(); ++i) index_of[run.parameters[i].name] = i;
  std::vector<Counterpart> pairs;
  for (const Parameter& weight : own.parameters) {
    if (!index_of.contains(weight.name)) return {};
    const Parameter& original = run.parameters[index_of[weight.name]];
    const Axes& axes = described[index_of[weight.name]].usual.readings.at(0);
    const bool may_move = axes.size() > 1 && !weight.layout.empty() && weight.layout != kTableLayout;
    if (original.value.shape() != weight.value.shape() || (may_move && axes != weight.layout)) return {};
    pairs.push_back({&original, original, &weight});
  }
  return pairs;
}

std::vector<Counterpart> PairByMeaning(const Model& model, const Run& run, const DescribedWeights& described,
                                       const HostRun& host, const Run& own, const Json& mapping) {
  const Model own_model = host.has_graph() ? host.Finish() : Model();
  GraphUses uses = UsesInGraph(own_model).value_or(GraphUses());
  for (const Parameter& weight : own.parameters) {
    if (weight.value.shape().size() < 2 || !weight.layout.empty() || !uses[weight.name].axes.empty()) continue;
    Refuse(Invalid("the run has other names or shapes than the host, and nothing says what the axes of ", weight.name,
                   " mean. Give its layout."));
  }
  DescribedWeights own_described = WeightsWithUses(own, own_model);
  for (DescribedWeight& weight : own_described)
    weight.usual.channels_first = host.channels_first().value_or(weight.usual.channels_first);
  GraphUses run_uses = UsesInGraph(model).value_or(GraphUses());
  const bool knows_channels = !model.graph.outputs.empty() && std::ranges::all_of(run_uses, [](const auto& entry) {
    return entry.second.feature_map.empty() || entry.second.channels_first.has_value();
  });
  const Json links = MatchWeights(described, model, own_described, {mapping, /*checked=*/false, knows_channels}).at(0);
  std::set<std::string> taken;
  for (const Json& link : links) {
    const std::string& name = own.parameters.at(link.at("target").get<size_t>()).name;
    const std::string source = link.at("terms").empty() ? "" : link["terms"][0].at("parameter");
    if (run_uses[source].channels_first && !host.channels_first() && !uses[name].channels_first) {
      Refuse(Invalid(name,
                     " follows a flattened feature map, and nothing says where the host has the channels in that. "
                     "Say so with onnx_resume_builder_set_channels_first, or give the host's graph."));
    }
    if (link["terms"].size() != 1 || !taken.insert(source).second)
      Refuse(Unsupported("the run packs or splits what the host has in ", name, ". Give the host the run's weights."));
  }
  return CounterpartsByLinks(run, own, links);
}

}  // namespace

std::vector<Counterpart> PairWithHost(const Model& model, const Run& run, const HostRun& host, const Run& own,
                                      const Json& mapping) {
  const DescribedWeights described = WeightsWithUses(run, model);
  const bool flattens_otherwise = std::ranges::any_of(UsesInGraph(model).value_or(GraphUses()), [&](const auto& entry) {
    return entry.second.channels_first && host.channels_first() && entry.second.channels_first != host.channels_first();
  });
  std::vector<Counterpart> pairs;
  if (mapping.empty() && !flattens_otherwise) pairs = PairByName(run, described, own);
  if (pairs.empty()) pairs = PairByMeaning(model, run, described, host, own, mapping);

  std::set<const Parameter*> paired;
  for (const Counterpart& pair : pairs) paired.insert({pair.original, pair.other});
  const std::set<std::string> changing = StateNames(model);
  for (const Parameter& weight : run.parameters) {
    if (!paired.contains(&weight) && changing.contains(weight.name) && IsFloat(weight.value.dtype()))
      Refuse(Invalid("the host has no weight for the run's ", weight.name, ". List that too."));
  }
  for (const Parameter& weight : own.parameters) {
    if (!paired.contains(&weight)) Refuse(Invalid("the run has no weight for the host's ", weight.name, "."));
  }
  return pairs;
}

}  // namespace onnx_resume
