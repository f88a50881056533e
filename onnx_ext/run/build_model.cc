#include "onnx_ext/run/build_model.h"

#include <algorithm>
#include <set>

#include "base/refusal.h"
#include "onnx_ext/expansion/standard_optimizers.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/extensions.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/rule_functions.h"
#include "optimizers/update.h"
#include "optimizers/validate.h"

namespace onnx_resume {
namespace {

constexpr std::array kGradientMarkers = {
    R"(<domain: "onnx_resume", opset_import: ["": 17], doc_string: "Identity, through which no gradient flows.">
       StopGradient (x) => (y) { y = Identity (x) })",
    R"(<domain: "onnx_resume", opset_import: ["": 17], doc_string: "Stands for the gradient of x.">
       Cotangent (x) => (y) { y = Identity (x) })",
    R"(<domain: "onnx_resume", opset_import: ["": 17],
        doc_string: "Identity of x. `input` gets `gradient`, computed with the gradient of y as `cotangent`.">
       WithGradient (x, cotangent, input, gradient) => (y) { y = Identity (x) })"};

bool Calls(const std::vector<Node>& nodes, const std::string& op) {
  return std::ranges::any_of(nodes, [&](const Node& node) {
    const auto body = node.Get<Subgraph>("body");
    return node.Is(kOwnDomain, op) || (body && Calls(body->nodes, op));
  });
}

// 0, or a failure in any runtime: one element cannot be reshaped into two. Its error gives the node's name.
Value ZeroOrFailure(Value holds, const Check& check) {
  GraphBuilder& builder = BuilderOf(holds);
  const Value shape = Where(holds, builder.Constant(Ints{1}), builder.Constant(Ints{2}));
  const Node reshape{.op = "Reshape", .name = absl::StrCat(check.name, ": ", check.message)};
  return Sum(builder.Add(reshape, {builder.Constant(Ints{0}), shape})[0], {0});
}

class RunModelBuilder {
 public:
  RunModelBuilder(const Run& run, Network& network) : run_(run), network_(network), builder_(network.builder) {}

  Model Build() {
    Model model = NewModel(builder_.opset());
    model.opsets.insert(network_.other_opsets.begin(), network_.other_opsets.end());
    model.metadata = network_.metadata;
    if (network_.noise.has_grids()) model.metadata.insert(kGridStreamEntry);
    model.graph = InferenceGraph();
    model.training.push_back(Algorithm());
    model.opsets[kTrainingDomain] = 1;
    model.functions = functions_.functions();
    for (const char* text : kGradientMarkers) {
      const Function marker = ParseFunctionText(text);
      if (Calls(model.graph.nodes, marker.signature.op) ||
          Calls(model.training[0].algorithm.nodes, marker.signature.op))
        model.functions.emplace_back(marker).opsets[""] = builder_.opset();
    }
    if (!model.functions.empty()) model.opsets[kOwnDomain] = 1;
    WriteManifest(run_, model);
    return model;
  }

 private:
  Graph InferenceGraph() {
    Graph graph{.name = "model", .nodes = builder_.Export(builder_.Ancestors(network_.outputs))};
    for (const Value input : network_.inputs) graph.inputs.push_back(builder_.InfoOf(input));
    for (const Value output : network_.outputs) graph.outputs.push_back(builder_.InfoOf(output));
    for (const Parameter& parameter : run_.parameters) graph.initializers.push_back({parameter.name, parameter.value});
    return graph;
  }

  Training Algorithm() {
    Training training{{.name = "training_step", .initializers = OptimizerState(run_)}};
    Graph& graph = training.algorithm;
    std::map<std::string, Value> state = {{std::string(kStepName), network_.step}};
    for (const NamedTensor& tensor : graph.initializers) {
      if (!state.contains(tensor.name)) state[tensor.name] = builder_.Leaf(tensor);
    }
    for (size_t i = 0; i < run_.parameters.size(); ++i) state[run_.parameters[i].name] = network_.parameters[i];

    builder_.SetPrefix("update/");
    inputs_ = network_.targets;
    Values outputs;
    if (network_.loss) outputs.push_back(builder_.Distinct(network_.loss, kLossName));
    const Value objective = network_.loss && run_.loss_scale ? outputs[0] * state[std::string(kLossScaleName)]
                            : network_.loss                  ? outputs[0]
                                                             : Value();
    const auto apply = [&](RuleCall& call) {
      if (!ApplyStandardOperator(call)) functions_.Apply(call);
    };
    Update update =
        BuildUpdate(run_, state, objective ? Gradients(objective) : GradientInputs(), {apply, AdvanceInGraph});
    for (const auto& [index, value] : network_.statistics) {
      update.next[run_.parameters[index].name] = Cast(value, run_.parameters[index].value.dtype());
    }
    outputs.push_back(builder_.Distinct(update.rates.at(0), kRateName));
    for (size_t i = 0; i < network_.predictions.size(); ++i) {
      outputs.push_back(
          builder_.Distinct(network_.predictions[i], kPredictionPrefix + builder_.NameOf(network_.outputs.at(i))));
    }
    Value all_hold = update.rates_are_known;
    if (all_hold)
      all_hold = outputs.emplace_back(builder_.Distinct(all_hold, absl::StrCat(kCheckPrefix, kScheduleCheck)));
    for (size_t i = 0; i < run_.checks.size(); ++i) {
      const Value holds =
          outputs.emplace_back(builder_.Distinct(network_.checks.at(i), kCheckPrefix + run_.checks[i].name));
      // Most runs have a batch check, and passing the old state on would slow each of their steps.
      if (Value& step = update.next[std::string(kStepName)]; run_.checks[i].name.starts_with(kBatchCheck)) {
        step = step + ZeroOrFailure(holds, run_.checks[i]);
      } else {
        all_hold = all_hold ? And(all_hold, holds) : holds;
      }
    }
    for (const auto& [name, value] : update.next) {
      const Value old = state.at(name);
      outputs.push_back(
          builder_.Distinct(all_hold && !value.Is(old) ? Select(all_hold, value, old) : value, kNextPrefix + name));
      training.update_binding.emplace_back(name, builder_.NameOf(outputs.back()));
    }

    std::vector<int> own_nodes;
    std::ranges::set_difference(builder_.Ancestors(outputs), builder_.Ancestors(network_.outputs),
                                std::back_inserter(own_nodes));
    graph.nodes = builder_.Export(own_nodes);
    for (const Value input : inputs_) graph.inputs.push_back(builder_.InfoOf(input));
    for (const Value output : outputs) graph.outputs.push_back(builder_.InfoOf(output));
    graph.value_info = gradient_types_;
    AddSettings(outputs, graph);
    return training;
  }

  void AddSettings(const Values& outputs, Graph& graph) const {
    std::set<std::string> used;
    for (const Value leaf : builder_.LeavesOf(outputs)) used.insert(builder_.NameOf(leaf));
    std::vector<NamedTensor> settings = builder_.hyperparameters();
    for (const NamedTensor& usual : {NamedTensor{kSeedName, Tensor::Scalar(DType::kInt64, 0)},
                                     {kNoiseActiveName, Tensor::Scalar(DType::kBool, 1)}}) {
      const auto own = network_.noise_settings.find(usual.name);
      settings.push_back(own == network_.noise_settings.end() ? usual : NamedTensor{usual.name, own->second});
    }
    std::ranges::copy_if(settings, std::back_inserter(graph.initializers),
                         [&](const NamedTensor& setting) { return used.contains(setting.name); });
  }

  // Without a forward graph, whoever has the model supplies the gradients.
  std::map<std::string, Gradient> GradientInputs() {
    std::map<std::string, Gradient> gradients;
    for (const size_t index : TrainedParameters(run_)) {
      const Parameter& parameter = run_.parameters[index];
      gradients[parameter.name].values = inputs_.emplace_back(
          builder_.Leaf({"gradient/" + parameter.name, {DType::kFloat32, parameter.value.shape()}}));
    }
    return gradients;
  }

  std::map<std::string, Gradient> Gradients(Value objective) {
    Values weights;
    Values rows;
    std::vector<size_t> tables;
    for (const size_t index : TrainedParameters(run_)) {
      if (!run_.parameters[index].sparse_rows) {
        weights.push_back(network_.parameters[index]);
        continue;
      }
      tables.push_back(index);
      for (const Network::Lookup& lookup : network_.lookups.at(index)) rows.push_back(lookup.rows);
    }
    std::map<std::string, Gradient> gradients;
    const Values weight_gradients = AddGradientNode(objective, weights);
    for (size_t i = 0; i < weights.size(); ++i)
      gradients[builder_.NameOf(weights[i])].values = ToFloat(weight_gradients[i]);

    const Values row_gradients = AddGradientNode(objective, rows);
    auto next_gradient = row_gradients.begin();
    for (const size_t index : tables) {
      const Shape table = run_.parameters[index].value.shape();
      Values ids;
      Values values;
      for (const Network::Lookup& lookup : network_.lookups.at(index)) {
        const Dim count = Product(DimsOf(lookup.ids));
        ids.push_back(ReshapeTo(lookup.ids, {count}));
        values.push_back(ReshapeTo(*next_gradient++, {count, table[1]}));
      }
      gradients[run_.parameters[index].name] = {Concat(values, 0), [all_ids = Concat(ids, 0), table](Value each) {
                                                  return ScatterAdd(each, 0, all_ids, table[0]);
                                                }};
    }
    return gradients;
  }

  Values AddGradientNode(Value objective, const Values& variables) {
    if (variables.empty()) return {};
    Node node{"Gradient", kTrainingDomain};
    std::vector<TensorType> types;
    Strings xs;
    for (const Value variable : variables) {
      node.outputs.push_back("gradient/" + xs.emplace_back(builder_.NameOf(variable)));
      types.push_back(builder_.TypeOf(variable));
    }
    const std::set<std::string> listed(xs.begin(), xs.end());
    Values inputs = variables;
    Strings zs;
    for (const Value leaf : builder_.LeavesOf({objective}, variables)) {
      if (!listed.contains(builder_.NameOf(leaf))) zs.push_back(builder_.NameOf(inputs.emplace_back(leaf)));
    }
    node.attributes = {{"xs", xs}, {"y", builder_.NameOf(objective)}};
    if (!zs.empty()) node.attributes["zs"] = zs;
    Values gradients = builder_.Add(node, inputs, types, /*also_reads=*/{objective});
    for (const Value gradient : gradients) gradient_types_.push_back(builder_.InfoOf(gradient));
    return gradients;
  }

  const Run& run_;
  Network& network_;
  GraphBuilder& builder_;
  RuleFunctions functions_;
  Values inputs_;
  // Gradient has no shape inference, so the file states its results.
  std::vector<ValueInfo> gradient_types_;
};

}  // namespace

Model BuildRunModel(const Run& run, Network& network) {
  ValidateRun(run);
  return RunModelBuilder(run, network).Build();
}

}  // namespace onnx_resume
