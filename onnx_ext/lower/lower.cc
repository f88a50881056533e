#include "onnx_ext/lower/lower.h"

#include <algorithm>
#include <set>

#include "base/refusal.h"
#include "onnx_ext/expansion/importer.h"
#include "onnx_ext/graph/noise.h"
#include "onnx_ext/lower/forward_part.h"
#include "onnx_ext/lower/small_integers.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/build_model.h"
#include "onnx_ext/run/manifest.h"
#include "optimizers/custom_rule.h"

namespace onnx_resume {
namespace {

// Scalars become constants, so that hyperparameters combine in double precision and switches fold away.
void DefineFixed(const NamedTensor& initializer, const std::function<double(float)>& widen, bool dropout,
                 GraphBuilder& builder, Importer& importer, std::vector<std::pair<Value, Tensor>>& fixed) {
  const auto& [name, tensor] = initializer;
  if (name == kNoiseActiveName && !dropout) {
    importer.Define(name, builder.Constant(0, DType::kBool));
  } else if (importer.IsVariable(name) || !tensor.shape().empty()) {
    importer.Define(name,
                    fixed.emplace_back(builder.Leaf({name, {tensor.dtype(), tensor.shape()}}, &tensor), tensor).first);
  } else if (tensor.dtype() == DType::kFloat32) {
    importer.Define(name, builder.Constant(widen(static_cast<float>(tensor.Item())), DType::kFloat32));
  } else {
    importer.Define(name, builder.Constant(tensor));
  }
}

void ReserveLeaves(const Graph& graph, GraphBuilder& builder) {
  for (const ValueInfo& input : graph.inputs) builder.Reserve(input.name);
  for (const NamedTensor& initializer : graph.initializers) builder.Reserve(initializer.name);
}

void CheckFits(const TrainingStep::State& state) {
  const TensorType& next = BuilderOf(state.next).TypeOf(state.next);
  const Shape& shape = state.saved.shape();
  const auto fits = [](int64_t inferred, int64_t extent) { return inferred < 0 || inferred == extent; };
  if ((next.dtype != DType::kUnknown && next.dtype != state.saved.dtype()) ||
      (next.shape && !std::ranges::equal(*next.shape, shape, fits))) {
    Refuse(Invalid("update_binding assigns ", NameOf(next.dtype), ShapeText(next.shape.value_or(Shape{-1})), " to '",
                   state.name, "', which is ", NameOf(state.saved.dtype()), ShapeText(shape),
                   ". Fix the program that wrote the file."));
  }
}

// Each entry of training_info is a stage, which sees the assignments of those before it.
class StepBuilder {
 public:
  StepBuilder(const Model& model, const LowerOptions& options)
      : model_(model), options_(options), manifest_(ReadManifest(model)), widen_(Widener(manifest_)) {}

  TrainingStep Build() && {
    std::vector<Model> stages;
    for (const Training& training : model_.training) stages.push_back(Normalize(Concatenated(model_, training)));
    step_.opsets = stages.at(0).opsets;
    step_.builder = std::make_unique<GraphBuilder>(step_.opsets.at(""));
    step_.has_small_counters = !manifest_.is_null();
    GraphBuilder& builder = *step_.builder;
    Reserve(kLossName);
    for (const Check& check : ChecksOf(model_, manifest_)) Reserve(kCheckPrefix + check.name);
    for (const Model& stage : stages) ReserveLeaves(stage.graph, builder);
    DeclareData(stages);
    DeclareState();
    const Json& optimizers = Member(manifest_, "optimizers");
    step_.takes_nan = state_index_.contains(std::string(kGoodStepsName)) ||
                      (optimizers.size() == 1 && optimizers[0].value("/groups/0/rule"_json_pointer / kTakesNaN, false));
    for (size_t i = 0; i < stages.size(); ++i) AddStage(stages[i].graph, model_.training[i], /*is_first=*/i == 0);
    if (options_.checks_integers) CheckIntegersAreSmall(step_);
    return std::move(step_);
  }

 private:
  void Reserve(const std::string& output) { step_.builder->Reserve(*step_.reserved_names.insert(output).first); }

  // Inputs whose defaults are overridden come last.
  void DeclareData(const std::vector<Model>& stages) {
    const std::set<std::string> optional = InputsWithDefaults(model_);
    for (const bool has_default : {false, true}) {
      for (const Model& stage : stages) {
        for (size_t i = 0; i < stage.graph.inputs.size(); ++i) {
          const ValueInfo& input = stage.graph.inputs[i];
          if (optional.contains(input.name) != has_default || (has_default && !options_.fed.contains(input.name)) ||
              shared_.contains(input.name))
            continue;
          shared_[input.name] = step_.data.emplace_back(step_.builder->Leaf(input));
          if (!has_default) ++step_.required_count;
          if (!has_default && i < model_.graph.inputs.size()) ++step_.model_input_count;
        }
      }
    }
  }

  void DeclareState() {
    const auto initializers = InitializersOf(model_);
    for (const Training& training : model_.training) {
      for (const auto& [name, next] : training.update_binding) {
        if (options_.fed.contains(name))
          Refuse(Invalid("the array '", name, "' would replace state that each step assigns. Leave it out."));
        if (!state_index_.try_emplace(name, step_.state.size()).second) continue;
        const Tensor& saved = *initializers.at(name);
        Reserve(kNextPrefix + name);
        const Value now = shared_[name] = step_.builder->Leaf(NamedTensor{name, saved});
        step_.state.push_back({name, saved, now, now});
      }
    }
  }

  void AddStage(const Graph& graph, const Training& training, bool is_first) {
    GraphBuilder& builder = *step_.builder;
    Importer importer(builder, graph, widen_, options_.dropout);
    importer.Intercept([&](const Node& node, const Values& inputs) -> Values {
      if (!options_.obeys_checks || !is_first || !node.Is("", "Identity") ||
          !node.outputs.at(0).starts_with(kCheckPrefix) ||
          std::ranges::count(graph.outputs, node.outputs[0], &ValueInfo::name) == 0)
        return options_.intercept ? options_.intercept(node, inputs) : Values();
      conditions_[node.outputs[0]] = inputs.at(0);
      return {builder.Constant(1, DType::kBool)};
    });
    for (const auto& [name, value] : shared_) importer.Define(name, value);
    for (const NamedTensor& initializer : graph.initializers) {
      if (shared_.contains(initializer.name)) continue;
      DefineFixed(initializer, widen_, options_.dropout, builder, importer, step_.fixed);
      if (const Value value = importer.Find(initializer.name);
          builder.ProducerOf(value) < 0 && IsOfModel(initializer.name))
        shared_[initializer.name] = value;
    }
    if (options_.in_parts) AccumulateIn(importer, graph);
    importer.Run();

    for (const auto& [name, next] : training.update_binding) {
      TrainingStep::State& state = step_.state[state_index_.at(name)];
      state.next = importer.Find(next);
      CheckFits(state);
      // A later gradient by it must not be that by an equal value.
      if (model_.training.size() > 1) shared_[name] = builder.Distinct(state.next);
    }
    std::ranges::copy(importer.gradients(), std::back_inserter(step_.gradients));
    if (is_first) TakeResults(graph, importer);
  }

  void AccumulateIn(Importer& importer, const Graph& graph) {
    if (model_.training.size() > 1)
      Refuse(Unsupported("the file's step has several stages, and takes no list of batches. Give it one batch."));
    const auto input = [this](const char* name, TensorType type) {
      return step_.data.emplace_back(
          step_.builder->Leaf({absl::StrCat("accumulation/", name, step_.data.size()), std::move(type)}));
    };
    const Value number = input("number", {DType::kInt64, Shape{}});
    const Value share = input("share", {DType::kFloat32, Shape{}});
    // Each part needs dropout masks of its own.
    constexpr double kSeedStride = 1000003;
    if (std::ranges::count(graph.initializers, kSeedName, &NamedTensor::name) > 0)
      importer.Define(kSeedName, importer.Find(kSeedName) + number * kSeedStride);
    importer.ChangeGradients([=](Value gradient) {
      if (!IsStatic(gradient.shape()))
        Refuse(Unsupported("the run updates an embedding row by row, and takes no list of batches. Give it one."));
      const Value sum = input("sum", {gradient.dtype(), gradient.shape()});
      return Cast(ToFloat(sum) + ToFloat(gradient) * share, gradient.dtype());
    });
  }

  bool IsOfModel(const std::string& name) const {
    return model_.training.size() > 1 && std::ranges::count(model_.graph.initializers, name, &NamedTensor::name) > 0;
  }

  void TakeResults(const Graph& graph, const Importer& importer) {
    const auto output_or = [&](const std::string& name, Value fallback) {
      return std::ranges::count(graph.outputs, name, &ValueInfo::name) > 0 ? importer.Find(name) : fallback;
    };
    // A gradient is that of the sum, if the objective is not a scalar.
    if (const Value loss = output_or(kLossName, importer.objective())) step_.loss = Sum(loss);
    step_.rate = output_or(kRateName, importer.rate());
    for (const ValueInfo& output : model_.graph.outputs) {
      step_.outputs.push_back(importer.Find(output.name));
      step_.predictions.push_back(output_or(kPredictionPrefix + output.name, step_.outputs.back()));
    }
    for (const Check& check : ChecksOf(model_, manifest_)) {
      const std::string output = kCheckPrefix + check.name;
      const Value holds = conditions_.contains(output) ? conditions_[output] : importer.Find(output);
      if (holds.dtype() != DType::kBool || step_.builder->TypeOf(holds).shape != Shape{})
        Refuse(Invalid("the output '", output, "' must be one bool. Fix the program that wrote it."));
      step_.checks.emplace_back(check, holds);
    }
  }

  const Model& model_;
  const LowerOptions& options_;
  Json manifest_;
  std::function<double(float)> widen_;
  TrainingStep step_;
  std::map<std::string, Value> shared_;  // What all stages read: the data, the present state and the frozen weights.
  std::map<std::string, size_t> state_index_;
  std::map<std::string, Value> conditions_;
};

// An output that only copies a value gives its name to that value, which spares a runtime the copy.
void MergeOutputCopies(const GraphBuilder& builder, const Values& outputs, Graph& graph) {
  std::set<std::string> pinned;
  for (const int index : builder.Ancestors(outputs)) {
    const BuiltNode& node = builder.node(index);
    for (size_t i = node.inputs.size(); i < node.in.size(); ++i) pinned.insert(builder.NameOf(node.in[i]));
  }
  absl::flat_hash_map<std::string, std::string> renamed;
  for (const Value output : outputs) {
    const Value source = builder.node(builder.ProducerOf(output)).in.at(0);
    if (builder.ProducerOf(source) >= 0 && !builder.ConstantOf(source) && !pinned.contains(builder.NameOf(source)))
      renamed.try_emplace(builder.NameOf(source), builder.NameOf(output));
  }
  const auto rename = [&](std::string& name) {
    if (const auto found = renamed.find(name); found != renamed.end()) name = found->second;
  };
  for (Node& node : graph.nodes) {
    std::ranges::for_each(node.inputs, rename);
    std::ranges::for_each(node.outputs, rename);
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.Is("", "Identity") && node.inputs == node.outputs; });
}

}  // namespace

Model Rebuilt(const Model& normalized, bool dropout, absl::FunctionRef<void(Importer&)> prepare) {
  const Graph& graph = normalized.graph;
  GraphBuilder builder(normalized.opsets.at(""));
  ReserveLeaves(graph, builder);
  for (const ValueInfo& output : graph.outputs) builder.Reserve(output.name);
  const auto widen = Widener(Json());
  Importer importer(builder, graph, widen, dropout);
  prepare(importer);

  std::map<std::string, Value> inputs;
  for (const ValueInfo& input : graph.inputs) importer.Define(input.name, inputs[input.name] = builder.Leaf(input));
  std::vector<std::pair<Value, Tensor>> fixed;
  std::vector<NamedTensor> defaults;
  for (const NamedTensor& initializer : graph.initializers) {
    if (inputs.contains(initializer.name)) {
      defaults.push_back(initializer);
    } else {
      DefineFixed(initializer, widen, dropout, builder, importer, fixed);
    }
  }
  importer.Run();

  Values outputs;
  for (const ValueInfo& output : graph.outputs) {
    const Value value = importer.Find(output.name);
    outputs.push_back(builder.NameOf(value) == output.name ? value : builder.Distinct(value, output.name));
  }
  Model lowered = ModelOf(builder, normalized.opsets, {}, fixed, outputs);
  std::erase_if(outputs, [&](Value output) { return builder.ProducerOf(output) < 0; });
  MergeOutputCopies(builder, outputs, lowered.graph);
  lowered.graph.name = graph.name;
  lowered.graph.inputs = graph.inputs;
  lowered.graph.outputs = graph.outputs;
  lowered.graph.initializers.insert(lowered.graph.initializers.end(), defaults.begin(), defaults.end());
  lowered.metadata = normalized.metadata;
  return lowered;
}

Model ModelOf(const GraphBuilder& builder, const std::map<std::string, int64_t>& opsets, const Values& inputs,
              const std::vector<std::pair<Value, Tensor>>& fixed, const Values& outputs) {
  Model model = NewModel(builder.opset());
  Graph& graph = model.graph = {
      .name = "training_step",
      .nodes = builder.Export(builder.Ancestors(outputs, {}, /*values_only=*/true), /*standard_only=*/true)};
  for (Node& node : graph.nodes) {
    // Expanding a function twice would repeat its names. That of a batch check is its message.
    if (!node.name.starts_with(kBatchCheck)) node.name.clear();
    if (opsets.contains(node.domain)) model.opsets.emplace(node.domain, opsets.at(node.domain));
  }
  for (const Value input : inputs) graph.inputs.push_back(builder.InfoOf(input));
  for (const Value output : outputs) graph.outputs.push_back(builder.InfoOf(output));
  const Values leaves = builder.LeavesOf(outputs);
  for (const auto& [value, tensor] : fixed) {
    if (std::ranges::binary_search(leaves, value.id(), {}, &Value::id))
      graph.initializers.push_back({builder.NameOf(value), tensor});
  }
  return model;
}

TrainingStep LowerStep(const Model& model, const LowerOptions& options) { return StepBuilder(model, options).Build(); }

void CheckLowers(Model model) {
  // The update repeats itself for each weight, and would take most of the time and memory.
  constexpr size_t kMostUpdates = 512;
  auto& [algorithm, bindings, rest] = model.training.at(0);
  if (bindings.size() <= kMostUpdates) return static_cast<void>(LowerStep(model, {}));
  std::vector<std::pair<std::string, std::string>> sample;
  absl::flat_hash_set<std::string> needed;
  for (size_t i = 0; i < kMostUpdates; ++i)
    needed.insert(sample.emplace_back(bindings[i * bindings.size() / kMostUpdates]).second);
  bindings = std::move(sample);
  PruneUpdate(algorithm, std::move(needed));
  model.metadata.clear();
  LowerStep(model, {});
}

Model ModelOf(TrainingStep& step, const Values& inputs, const NamedValues& outputs) {
  GraphBuilder& builder = *step.builder;
  Values named;
  for (const auto& [name, value] : outputs) {
    const bool is_reserved = step.reserved_names.erase(name) > 0;
    named.push_back(builder.Distinct(value, is_reserved ? name : builder.UniqueName(name)));
  }
  Model model = ModelOf(builder, step.opsets, inputs, step.fixed, named);
  MergeOutputCopies(builder, named, model.graph);
  return model;
}

Model LowerInPlace(const Model& model, bool dropout) {
  if (std::ranges::count(model.graph.nodes, kTrainingDomain, &Node::domain) == 0) {
    Refuse(
        Invalid("the model has no training_info and no training operators, so there is nothing to lower. "
                "Make a run from a checkpoint with `onnx-resume export`."));
  }
  RunChecker(model);
  return Rebuilt(Normalize(model), dropout, [](Importer&) {});
}

}  // namespace onnx_resume
