#include "onnx_ext/lower/forward_part.h"

#include <algorithm>
#include <ranges>

#include "base/refusal.h"
#include "onnx_ext/expansion/importer.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/build_model.h"
#include "onnx_ext/run/manifest.h"
#include "optimizers/update.h"

namespace onnx_resume {

void PruneUpdate(Graph& algorithm, absl::flat_hash_set<std::string> needed) {
  std::erase_if(algorithm.outputs, [&](const ValueInfo& output) { return !needed.contains(output.name); });
  std::vector<Node> kept;
  bool before_gradients = false;
  for (Node& node : std::views::reverse(algorithm.nodes)) {
    before_gradients |= node.Is(kTrainingDomain, "Gradient");
    if (!before_gradients &&
        std::ranges::none_of(node.outputs, [&](const std::string& name) { return needed.contains(name); }))
      continue;
    needed.insert(node.inputs.begin(), node.inputs.end());
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(algorithm.nodes = std::move(kept));
  std::erase_if(algorithm.initializers,
                [&](const NamedTensor& initializer) { return !needed.contains(initializer.name); });
}

Model WithoutUpdate(Model model, const Run& run) {
  if (model.graph.outputs.empty()) Refuse(Invalid("the run has no forward graph"));
  auto& [algorithm, bindings, rest] = model.training.at(0);
  absl::flat_hash_set<std::string> needed;
  for (const ValueInfo& output : algorithm.outputs) {
    if (output.name != kRateName && !output.name.starts_with(kNextPrefix)) needed.insert(output.name);
  }
  needed.erase(absl::StrCat(kCheckPrefix, kScheduleCheck));
  absl::flat_hash_map<std::string, std::string> next_of(bindings.begin(), bindings.end());
  for (const size_t index : TrainedParameters(run)) next_of[run.parameters[index].name] = run.parameters[index].name;
  bindings.clear();
  for (const Parameter& parameter : run.parameters) {
    if (const auto next = next_of.find(parameter.name); next != next_of.end())
      needed.insert(bindings.emplace_back(*next).second);
  }
  PruneUpdate(algorithm, std::move(needed));
  return model;
}

void KeepNoiseSettings(const Model& model, Network& network) {
  const auto initializers = InitializersOf(model);
  for (const char* name : {kSeedName, kNoiseActiveName}) {
    if (initializers.contains(name)) network.noise_settings[name] = initializers.at(name)->Owned();
  }
}

std::unique_ptr<Network> NetworkOf(const Model& model, const Run& run) {
  if (model.graph.outputs.empty()) return std::make_unique<Network>(run.parameters);
  const Model forward = WithoutUpdate(model, run);
  Model joined = Normalize(Concatenated(forward));
  Graph& graph = joined.graph;
  std::set<std::string> differentiated;
  for (const Node& node : graph.nodes) {
    for (const std::string& name : node.Is(kTrainingDomain, "Gradient") ? node.Get<Strings>("xs") : Strings())
      differentiated.insert(name);
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.domain == kTrainingDomain; });

  auto network = std::make_unique<Network>(run.parameters, joined.opsets.at(""));
  GraphBuilder& builder = network->builder;
  network->metadata = model.metadata;
  network->other_opsets = model.opsets;
  for (const char* domain : {"", kOwnDomain, kTrainingDomain}) network->other_opsets.erase(domain);
  for (const ValueInfo& output : graph.outputs) builder.Reserve(output.name);
  builder.Reserve(kRateName);

  Importer importer(builder, graph, Widener(Json()), /*dropout=*/true);
  importer.Define(std::string(kStepName), network->step);
  importer.Define(kSeedName, network->noise.seed());
  importer.Define(kNoiseActiveName, network->noise.active());
  std::map<std::string, size_t> index_of;
  for (size_t i = 0; i < run.parameters.size(); ++i) {
    importer.Define(run.parameters[i].name, network->parameters[i]);
    index_of[run.parameters[i].name] = i;
  }
  if (run.loss_scale) {
    // The next update declares the scale again, and nothing that is kept here reads it.
    importer.Define(std::string(kLossScaleName), builder.Constant(1, DType::kFloat32));
  }
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    Values& leaves = i < model.graph.inputs.size() ? network->inputs : network->targets;
    importer.Define(graph.inputs[i].name, leaves.emplace_back(builder.Leaf(graph.inputs[i])));
  }
  // A table that is updated row by row has a gradient for each lookup.
  importer.Intercept([&](const Node& node, const Values& inputs) -> Values {
    if (!node.Is("", "Gather") || !differentiated.contains(node.outputs.at(0))) return {};
    const auto table = std::ranges::find_if(network->parameters, [&](Value weight) {
      const BuiltNode* cast = MadeBy(inputs.at(0), "Cast");
      return weight.Is(cast ? cast->in[0] : inputs[0]);
    });
    if (table == network->parameters.end())
      Refuse(Unsupported(node.Label(), " looks up rows in something that is not a weight."));
    auto& lookups = network->lookups[table - network->parameters.begin()];
    const Value ids = lookups.empty() ? inputs.at(1) : builder.Distinct(inputs.at(1));
    return {lookups.emplace_back(inputs[1], Emit("Gather", {inputs[0], ids})).rows};
  });
  importer.Run();

  for (const ValueInfo& output : model.graph.outputs) {
    network->outputs.push_back(builder.Distinct(importer.Find(output.name), output.name));
    network->predictions.push_back(importer.Find(kPredictionPrefix + output.name));
  }
  network->loss = importer.Find(kLossName);
  for (const auto& [name, next] : forward.training[0].update_binding) {
    if (name != next) network->statistics[index_of.at(name)] = importer.Find(next);
  }
  for (const Check& check : run.checks) network->checks.push_back(importer.Find(kCheckPrefix + check.name));
  return network;
}

}  // namespace onnx_resume
