#include "onnx_ext/lower/host_programs.h"

#include <algorithm>
#include <set>

#include "base/refusal.h"
#include "onnx_ext/expansion/importer.h"
#include "onnx_ext/graph/ops.h"
#include "onnx_ext/lower/evaluation.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/build_model.h"
#include "onnx_ext/run/extensions.h"
#include "onnx_ext/run/manifest.h"
#include "optimizers/update.h"

namespace onnx_resume {
namespace {

struct JsonWriter {
  Json Nodes(const std::vector<Node>& nodes) const {
    Json list = Json::array();
    for (const Node& node : nodes) {
      Json attributes = Json::object();
      for (const auto& [key, attribute] : node.attributes) attributes[key] = std::visit(*this, attribute);
      list.push_back({{"op", node.op}, {"inputs", node.inputs}, {"outputs", node.outputs}, {"attributes", attributes}});
    }
    return list;
  }

  Json operator()(const Tensor& tensor) const {
    tensors.push_back({absl::StrCat(tensors.size()), tensor.Owned()});
    return {{"tensor", tensors.size() - 1}};
  }

  Json operator()(const Subgraph& graph) const {
    Json json = {{"nodes", Nodes(graph->nodes)}, {"inputs", Json::array()}};
    for (const ValueInfo& input : graph->inputs) json["inputs"].push_back(input.name);
    for (const ValueInfo& output : graph->outputs) json["outputs"].push_back(output.name);
    return json;
  }

  Json operator()(const SerializedAttribute&) const { return nullptr; }
  Json operator()(const auto& value) const { return value; }

  std::vector<NamedTensor>& tensors;
};

Json Entry(const NamedTensor& named) {
  return {{"name", named.name}, {"dtype", NameOf(named.tensor.dtype())}, {"shape", named.tensor.shape()}};
}

Gradient GradientInput(GraphBuilder& builder, const Parameter& parameter) {
  Shape shape = parameter.value.shape();
  if (!parameter.sparse_rows) return {builder.Leaf({"gradient/" + parameter.name, {DType::kFloat32, shape}})};
  const TensorType table{DType::kFloat32, shape};
  const int64_t rows = std::exchange(shape.at(0), -1);
  const Value ids = builder.Leaf({"ids/" + parameter.name, {DType::kInt64, Shape{-1}}});
  return {builder.Leaf({"gradient/" + parameter.name, {DType::kFloat32, shape}}),
          [&builder, ids, table, rows](Value each) {
            return builder.Add({.op = "SumRows", .domain = kOwnDomain, .attributes = {{"rows", rows}}}, {each, ids},
                               {table})[0];
          }};
}

}  // namespace

Json UpdateProgram(Run run, bool rates_are_given, std::vector<NamedTensor>& tensors) {
  GraphBuilder builder;
  builder.FoldHyperparameters();
  Json program = {
      {"state", Json::array()}, {"groups", Json::array()}, {"counts", Json::array()}, {"next", Json::array()}};
  std::map<std::string, Value> state;
  std::map<std::string, Gradient> gradients;
  for (const NamedTensor& tensor : OptimizerState(run)) {
    state[tensor.name] = builder.Leaf(tensor);
    program["state"].push_back(Entry(tensor));
  }
  program["counters"] = {kStepName, kLossScaleName, kGoodStepsName};
  for (Optimizer& optimizer : run.optimizers) {
    program["counters"].push_back(CountName(optimizer));
    program["counts"].push_back(CountName(optimizer));
    for (Group& group : optimizer.groups) {
      if (rates_are_given) group.rate = {group.rate.base};
      builder.Leaf({RateName(group), {DType::kFloat32, Shape{}}});
      Json members = Json::array();
      for (const size_t index : group.parameters) {
        const Parameter& parameter = run.parameters[index];
        state[parameter.name] = builder.Leaf(NamedTensor{parameter.name, parameter.value});
        gradients[parameter.name] = GradientInput(builder, parameter);
        Json& member = members.emplace_back(Entry({parameter.name, parameter.value}));
        member.update({{"sparse", parameter.sparse_rows.has_value()}, {"slots", Json::object()}});
        for (const auto& [slot, tensor] : parameter.slots) member["slots"][slot] = SlotName(parameter, slot);
      }
      program["groups"].push_back({{"rate", RateName(group)}, {"base", group.rate.base}, {"parameters", members}});
    }
  }
  if (run.loss_scale) program["scale"] = kLossScaleName;
  Values outputs;
  const Update update = BuildUpdate(run, state, gradients, {ApplyRuleInGraph, AdvanceInGraph});
  if (update.rates_are_known)
    program["check"] = Json::array({builder.NameOf(outputs.emplace_back(update.rates_are_known)), kScheduleHasEnded});
  for (const auto& [name, value] : update.next) {
    program["next"].push_back(Json::array({name, builder.NameOf(outputs.emplace_back(value))}));
  }
  program["nodes"] = JsonWriter{tensors}.Nodes(builder.Export(builder.Ancestors(outputs)));
  return program;
}

Json ForwardProgram(const Model& model, const Run& run, const Strings& operators, std::vector<NamedTensor>& tensors) {
  if (model.graph.outputs.empty())
    Refuse(Invalid("the run has no forward graph. Build the model in your framework, and pass that."));
  const Model joined = Normalize(Concatenated(model));
  const Graph& graph = joined.graph;
  GraphBuilder builder(joined.opsets.at(""));
  const auto widen = Widener(ReadManifest(model));
  Importer importer(builder, graph, widen, /*dropout=*/true);
  importer.ExpandAllBut({operators.begin(), operators.end()});
  // The host finds the gradients itself, and keeps the statistics as they were if a check fails.
  std::map<std::string, Value> conditions;
  importer.Intercept([&](const Node& node, const Values& inputs) -> Values {
    if (node.Is(kTrainingDomain, "Gradient")) return inputs;
    if (!node.Is("", "Identity") || !node.outputs.at(0).starts_with(kCheckPrefix)) return {};
    conditions[node.outputs[0]] = builder.Distinct(inputs.at(0));
    return {builder.Constant(1, DType::kBool)};
  });
  for (const ValueInfo& input : graph.inputs) importer.Define(input.name, builder.Leaf(input));
  for (const auto& [name, tensor] : graph.initializers)
    importer.Define(name, builder.Leaf({name, {tensor.dtype(), tensor.shape()}}));
  importer.Run();

  Values roots;
  const auto root = [&](const std::string& name) { return builder.NameOf(roots.emplace_back(importer.Find(name))); };
  Json program = {{"loss", root(kLossName)}, {"statistics", Json::array()}, {"lookups", Json::array()}};
  program["checks"] = Json::array();
  for (const auto& [name, message] : ChecksOf(model, ReadManifest(model))) {
    if (name == kScheduleCheck) continue;  // The host's scheduler sees to that.
    const auto found = conditions.find(kCheckPrefix + name);
    const Value holds = found != conditions.end() ? found->second : importer.Find(kCheckPrefix + name);
    program["checks"].push_back(Json::array({builder.NameOf(roots.emplace_back(holds)), message}));
  }
  for (const ValueInfo& input : graph.inputs)
    program["types"][input.name] = {{"dtype", NameOf(input.type.dtype)}, {"shape", input.type.shape.value_or(Shape{})}};
  std::set<std::string> outputs;
  for (const ValueInfo& output : graph.outputs) outputs.insert(output.name);
  for (const ValueInfo& output : model.graph.outputs) {
    program["outputs"].push_back(root(output.name));
    program["predictions"].push_back(
        root(outputs.contains(kPredictionPrefix + output.name) ? kPredictionPrefix + output.name : output.name));
  }
  std::set<size_t> trained;
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Group& group : optimizer.groups) trained.insert(group.parameters.begin(), group.parameters.end());
  }
  for (size_t i = 0; i < run.parameters.size(); ++i) {
    const std::string& name = run.parameters[i].name;
    if (!trained.contains(i) && outputs.contains(kNextPrefix + name))
      program["statistics"].push_back(Json::array({name, root(kNextPrefix + name)}));
  }
  for (const Node& node : graph.nodes) {
    for (const std::string& name : node.Is(kTrainingDomain, "Gradient") ? node.Get<Strings>("xs") : Strings()) {
      const Value rows = importer.Find(name);
      if (builder.ProducerOf(rows) < 0) continue;
      const Values& lookup = builder.node(builder.ProducerOf(builder.node(builder.ProducerOf(rows)).in[0])).in;
      program["lookups"].push_back({{"table", builder.NameOf(builder.LeavesOf({lookup.at(0)}).at(0))},
                                    {"ids", builder.NameOf(lookup.at(1))},
                                    {"rows", root(name)}});
    }
  }
  program["nodes"] = JsonWriter{tensors}.Nodes(builder.Export(builder.Ancestors(roots)));
  return program;
}

Json EvaluationProgram(const Model& model, const Strings& operators, std::vector<NamedTensor>& tensors) {
  EvaluationStep evaluation = LowerEvaluation(model, {}, /*checks_integers=*/false);
  const Model expanded = Rebuilt(EvaluationModel(evaluation), /*dropout=*/true, [&](Importer& importer) {
    importer.ExpandAllBut({operators.begin(), operators.end()});
  });
  Json program = {{"nodes", JsonWriter{tensors}.Nodes(expanded.graph.nodes)}, {"checks", Json::array()}};
  for (const auto& [check, holds] : evaluation.step.checks)
    program["checks"].push_back(Json::array({kCheckPrefix + check.name, check.message}));
  return program;
}

}  // namespace onnx_resume
