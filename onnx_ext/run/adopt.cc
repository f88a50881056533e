#include "onnx_ext/run/adopt.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <set>

#include "onnx_ext/expansion/importer.h"
#include "onnx_ext/graph/formula_text.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/build_model.h"
#include "onnx_ext/run/foreign_run.h"
#include "onnx_ext/run/manifest.h"

namespace onnx_resume {
namespace {

[[noreturn]] void RefuseAdoption(std::string_view cause) {
  Refuse(Unsupported("no framework can resume this file's training step, since ", cause,
                     ". Resume it with `train`, `lower` or run.trainer()."));
}

class Adopter {
 public:
  explicit Adopter(const Model& model)
      : model_(model),
        found_(DescribeForeign(model)),
        run_(found_.run),
        joined_(Normalize(Concatenated(model))),
        next_of_(model.training[0].update_binding.begin(), model.training[0].update_binding.end()) {}

  Model Adopt() {
    run_.assumptions.clear();
    run_.stored_names.clear();
    network_ = std::make_unique<Network>(run_.parameters, joined_.opsets.at(""));
    GraphBuilder& builder = network_->builder;
    builder.Reserve(kLossName);
    builder.Reserve(kRateName);
    Strings served_names;
    for (const ValueInfo& output : model_.graph.outputs) served_names.push_back(builder.UniqueName(output.name));

    Importer importer(builder, joined_.graph, Widener(Json()), /*dropout=*/true);
    importer.Intercept([&](const Node& node, const Values& inputs) { return TakeGradients(node, inputs); });
    DefineLeaves(importer);
    importer.Run();
    if (objective_.empty()) RefuseAdoption("it has no Gradient node");
    run_.source.loss = IsPlainCrossEntropy(importer) ? "cross_entropy" : kLossName;
    network_->loss = Sum(importer.Find(objective_));
    for (size_t i = 0; i < served_names.size(); ++i) {
      const Value output = network_->predictions.emplace_back(importer.Find(model_.graph.outputs[i].name));
      network_->outputs.push_back(builder.Distinct(output, served_names[i]));
    }
    if (!found_.rules_say_all) MakeOwnRules(importer);
    TakeStatistics(importer);
    return BuildRunModel(run_, *network_);
  }

 private:
  void DefineLeaves(Importer& importer) {
    GraphBuilder& builder = network_->builder;
    const auto initializers = InitializersOf(joined_);
    for (size_t i = 0; i < joined_.graph.inputs.size(); ++i) {
      const ValueInfo& input = joined_.graph.inputs[i];
      if (initializers.contains(input.name)) continue;
      Values& leaves = i < model_.graph.inputs.size() ? network_->inputs : network_->targets;
      importer.Define(input.name, leaves.emplace_back(builder.Leaf(input)));
    }
    for (size_t i = 0; i < run_.parameters.size(); ++i) index_of_[run_.parameters[i].name] = i;
    for (const auto& [name, tensor] : joined_.graph.initializers) {
      if (const auto counter = found_.counters.find(name); counter != found_.counters.end()) {
        const Value count = Cast(network_->step + static_cast<double>(counter->second - run_.step), tensor.dtype());
        importer.Define(name, Reshape(count, tensor.shape()));
      } else if (index_of_.contains(name) &&
                 (next_of_.contains(name) || (IsFloat(tensor.dtype()) && tensor.count() > 8))) {
        importer.Define(name, network_->parameters[index_of_[name]]);
      } else if (next_of_.contains(name)) {
        const Value leaf = builder.Leaf(NamedTensor{builder.UniqueName("stored"), tensor});
        importer.Define(name, leaf);
        stored_[leaf.id()] = {name, tensor};
      } else {
        importer.Define(name, builder.Constant(tensor));
      }
    }
  }

  // Keras has this loss built in.
  bool IsPlainCrossEntropy(const Importer& importer) const {
    if (model_.graph.outputs.size() != 1 || network_->targets.size() != 1) return false;
    const std::string& scores = model_.graph.outputs[0].name;
    return std::ranges::any_of(joined_.graph.nodes, [&](const Node& node) {
      return node.Is("", "SoftmaxCrossEntropyLoss") && node.outputs[0] == objective_ && node.inputs.size() == 2 &&
             node.inputs[0] == scores && importer.Find(node.inputs[1]).Is(network_->targets[0]) &&
             importer.Find(scores).rank() == 2 && node.Get<std::string>("reduction", "mean") == "mean" &&
             node.Int("ignore_index", -100) == -100;
    });
  }

  // Each becomes a leaf, which only the update reads.
  Values TakeGradients(const Node& node, const Values& inputs) {
    if (!node.Is(kTrainingDomain, "Gradient")) return {};
    const auto xs = node.Get<Strings>("xs");
    Strings named = xs;
    for (const std::string& name : node.Get<Strings>("zs")) named.push_back(name);
    const auto is_weight = [&](const std::string& name) { return index_of_.contains(name); };
    if ((!objective_.empty() && objective_ != node.Get<std::string>("y")) || named != node.inputs ||
        !std::ranges::all_of(xs, is_weight) ||
        std::ranges::any_of(inputs.begin() + std::ssize(xs), inputs.end(), [](Value held) {
          const GraphBuilder& builder = BuilderOf(held);
          return builder.ProducerOf(held) >= 0 && IsFloat(held.dtype()) && !builder.ConstantOf(held);
        }))
      RefuseAdoption("its gradients are not simply those of one loss by the weights");
    objective_ = node.Get<std::string>("y");
    Values gradients;
    for (size_t i = 0; i < xs.size(); ++i) {
      GraphBuilder& builder = network_->builder;
      if (inputs[i].dtype() != DType::kFloat32) RefuseAdoption(absl::StrCat("'", xs[i], "' is not float32"));
      gradients.push_back(gradient_of_[index_of_[xs[i]]] =
                              builder.Leaf({builder.UniqueName("gradient"), builder.TypeOf(inputs[i])}));
    }
    return gradients;
  }

  void MakeOwnRules(const Importer& importer) {
    Optimizer optimizer{"optimizer", run_.step};
    for (Parameter& parameter : run_.parameters) parameter.slots.clear();
    for (const auto& [index, gradient] : gradient_of_) {
      if (!next_of_.contains(run_.parameters[index].name)) continue;
      const Spec rule = RuleOf(importer, index);
      auto group = std::ranges::find(optimizer.groups, rule, &Group::rule);
      if (group == optimizer.groups.end()) {
        const size_t number = optimizer.groups.size();
        group = optimizer.groups.insert(
            group, {number == 0 ? "optimizer" : absl::StrCat("optimizer/group_", number), rule, {1}});
      }
      group->parameters.push_back(index);
    }
    if (optimizer.groups.empty()) RefuseAdoption("it assigns to no weight that it has a gradient of");
    for (const auto& [id, state] : stored_) {
      if (!taken_.contains(id)) RefuseAdoption(absl::StrCat("its state '", state.name, "' belongs to no one weight"));
    }
    run_.optimizers = {optimizer};
    run_.Assume(
        "The optimizer is the file's own update, which has its own learning rate. The learning rate shown here "
        "multiplies that one.");
  }

  Spec RuleOf(const Importer& importer, size_t index) {
    const GraphBuilder& builder = network_->builder;
    Parameter& parameter = run_.parameters[index];
    std::map<int, std::string> names = {{network_->parameters[index].id(), "weight"},
                                        {gradient_of_[index].id(), "gradient"},
                                        {network_->step.id(), "count"}};
    Strings slots;
    Values results = {importer.Find(next_of_[parameter.name])};
    for (size_t i = 0; i < results.size(); ++i) {
      for (const Value leaf : builder.LeavesOf({results[i]})) {
        if (names.contains(leaf.id())) continue;
        if (!stored_.contains(leaf.id()) || leaf.shape() != parameter.value.shape() ||
            leaf.dtype() != DType::kFloat32 || !taken_.insert(leaf.id()).second) {
          RefuseAdoption(
              absl::StrCat("the update of '", parameter.name,
                           "' reads more than its own gradient and state, as clipping by a global norm does"));
        }
        const auto& [name, tensor] = stored_[leaf.id()];
        parameter.slots[names[leaf.id()] = slots.emplace_back(absl::StrCat("state_", slots.size()))] = tensor;
        results.push_back(importer.Find(next_of_[name]));
      }
    }
    FormulaWriter formula(builder, names, [](const Node& node) { RefuseAdoption("its update has " + node.Label()); });
    const Strings written = formula.NamesOf(results);
    std::string ending =
        absl::StrCat("  move = Sub (", written[0],
                     ", weight)\n  scaled = Mul (learning_rate, move)\n  next_weight = Add (weight, scaled)\n");
    std::string inputs = "weight, gradient, learning_rate, count";
    std::string outputs = "next_weight";
    for (size_t i = 0; i < slots.size(); ++i) {
      absl::StrAppend(&ending, "  next_", slots[i], " = Identity (", written[i + 1], ")\n");
      absl::StrAppend(&inputs, ", ", slots[i]);
      absl::StrAppend(&outputs, ", next_", slots[i]);
    }
    const std::string function =
        absl::StrCat("<domain: \"file\", opset_import: [\"\": ", builder.opset(), "]>\nUpdate (", inputs, ") => (",
                     outputs, ") {\n", formula.text(), ending, "}");
    return {"custom", {{"name", "the file's update"}, {"slots", absl::StrJoin(slots, ",")}, {"function", function}}};
  }

  void TakeStatistics(const Importer& importer) {
    const std::vector<size_t> trained = TrainedParameters(run_);
    Values forward = {network_->loss};
    for (const auto& [name, index] : index_of_) {
      if (next_of_.contains(name) && std::ranges::count(trained, index) == 0)
        forward.push_back(network_->statistics[index] = importer.Find(next_of_[name]));
    }
    std::set<int> of_update;
    for (const auto& [id, state] : stored_) of_update.insert(id);
    for (const auto& [index, gradient] : gradient_of_) of_update.insert(gradient.id());
    for (const Value leaf : network_->builder.LeavesOf(forward)) {
      if (of_update.contains(leaf.id())) RefuseAdoption("its loss or a statistic reads the optimizer's state");
    }
    for (const Value leaf : network_->builder.LeavesOf(network_->outputs)) {
      if (leaf.Is(network_->step)) RefuseAdoption("its model reads a counter");
    }
  }

  const Model& model_;
  ForeignRun found_;
  Run& run_;
  Model joined_;
  std::map<std::string, std::string> next_of_;
  std::unique_ptr<Network> network_;
  std::map<std::string, size_t> index_of_;
  std::string objective_;
  std::map<size_t, Value> gradient_of_;
  std::map<int, NamedTensor> stored_;  // The state that is neither a weight nor a counter, by the id of its leaf.
  std::set<int> taken_;
};

}  // namespace

Model Adopted(const Model& model) {
  if (model.metadata.contains(kManifestKey)) return model;
  if (model.training.size() != 1) RefuseAdoption("it has several training_info entries");
  if (AwaitsInitialization(model)) RefuseAdoption("its initialization graph has not run yet");
  return Adopter(model).Adopt();
}

}  // namespace onnx_resume
