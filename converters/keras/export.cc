#include "converters/keras/export.h"

#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>

#include <algorithm>

#include "converters/assemble/inference_graph.h"
#include "converters/jaxpr/program.h"
#include "converters/keras/import/optimizer.h"
#include "converters/keras/model/adapted_input.h"
#include "converters/keras/model/exported_graph.h"
#include "converters/keras/model/regularizers.h"
#include "converters/keras/model/sharing.h"
#include "converters/keras/optimizer/classes.h"
#include "converters/keras/optimizer/state.h"
#include "converters/keras/weights.h"
#include "onnx_ext/run/build_model.h"
#include "optimizers/update.h"

namespace onnx_resume::keras {
namespace {

constexpr const char* kNoOptimizer =
    "the file holds no optimizer, as after include_optimizer=False or before compile(). Save the model again with its "
    "optimizer; or start a new one with --fresh-optimizer --optimizer NAME --loss NAME.";

class CheckpointReader : public PendingOptimizers {
 public:
  CheckpointReader(Checkpoint checkpoint, Assembly& assembly)
      : checkpoint_(std::move(checkpoint)),
        options_(assembly.options),
        written_model_(options_.model_config.is_null() ? checkpoint_.model_config : options_.model_config),
        model_(Untangle(written_model_)),
        assembly_(assembly),
        run_(assembly.run) {}

  void ReadModel() {
    CompleteCheckpoint();
    // It is a config of Keras's own, and is read as the file's would be.
    assembly_.options.optimizer = nullptr;
    if (!options_.weights_only) ReadSetup();
    if (checkpoint_.optimizer_config.is_null() && checkpoint_.optimizers.empty())
      assembly_.lacks_optimizer = kNoOptimizer;
    ReadWeights();
    for (size_t position = 0; checkpoint_.asks_origins && position < stored_.size(); ++position)
      run_.source.origins[parameter_of_[position]] = stored_[position].variable.object;
    if (options_.no_graph) return;
    run_.source.weighting = options_.weighting;
    if (checkpoint_.traced) return TakeTrace(*checkpoint_.traced);
    if (from_config_) {
      assembly_.network = std::make_unique<Network>(run_.parameters);
      BuildNetwork(model_, {checkpoint_.loss, checkpoint_.loss_weights, options_.weighting}, checkpoint_.dialect,
                   specs_, run_, *assembly_.network);
      run_.source.model_config = written_model_;
    } else {
      assembly_.repairs = RepairsOfExportedGraph(checkpoint_, model_, assembly_);
    }
    run_.source.loss = checkpoint_.loss;
    run_.source.loss_weights = checkpoint_.loss_weights;
  }

  void AddToRun() override {
    if (!checkpoint_.traced) options_.param_names = assembly_.listed_order;
    ReadState();
  }

 private:
  const StoredOptimizer& FirstOptimizer() const {
    static const StoredOptimizer none;
    return checkpoint_.optimizers.empty() ? none : checkpoint_.optimizers[0];
  }

  void TakeTrace(const Input& input) {
    std::map<size_t, size_t> parameter_of;
    for (size_t position = 0; position < stored_.size(); ++position) {
      const StoredVariable& variable = stored_[position].variable;
      Parameter& parameter = run_.parameters[parameter_of[variable.object] = parameter_of_[position]];
      if (variable.constraint.is_null()) continue;
      parameter.constraint = At("the weight " + parameter.name, [&] {
        return ConstraintSpec(Untangle(variable.constraint), std::ssize(parameter.value.shape()));
      });
    }
    if (input.state.contains("jaxpr")) {
      const auto parameter = [&](size_t tensor) { return parameter_of.at(tensor); };
      return jaxpr::BuildNetwork(input.state["jaxpr"], input.tensors, parameter, assembly_);
    }
    // PyTorch's capture is the assembly's graph already.
    assembly_.options.loss = kLossName;
    assembly_.options.param_names.clear();
    for (const auto& [initializer, tensor] : input.state.at("initializers").items())
      assembly_.options.param_names.push_back(run_.parameters[parameter_of.at(tensor)].name + " = " + initializer);
    assembly_.repairs = RepairsOfInferenceGraph(assembly_);
  }

  // Adds what the user gave, and what the file's structure shows of its writer.
  void CompleteCheckpoint() {
    Dialect& dialect = checkpoint_.dialect;
    checkpoint_.TakeVersion(TextMember(model_, "keras_version"), TextMember(model_, "backend"));
    checkpoint_.TakeTrainingConfig(Member(model_, "compile_config"));
    if (dialect.major == 0 && !model_.is_null()) {
      const bool keras3 = DumpJson(model_).find("\"batch_shape\"") != std::string::npos;
      dialect = {.major = keras3 ? 3 : 2, .minor = 15, .backend = dialect.backend, .compiled = dialect.compiled};
      run_.Ask({absl::StrCat("Nothing says which Keras wrote it. Does that differ from ", dialect.major,
                             ".15? Then put its keras_version into the model's config."),
                "model-config",
                {"FILE.json"},
                absl::StrCat("It trains as Keras ", dialect.major, ".15 does.")});
    }
    if (dialect.AtLeast(3, 17))
      run_.Assume("Keras " + checkpoint_.version + " trains as 3.16 does, the newest supported version.");
    if (dialect.backend.empty() && DumpJson(checkpoint_.optimizer_config).find("backend.torch") != std::string::npos) {
      dialect.backend = "torch";
      run_.Conclude("The optimizer is that of the torch backend.");
    }
    if (!options_.keras_backend.empty()) {
      if (dialect.major == 2 && options_.keras_backend != "tensorflow")
        Refuse(Invalid("Keras 2 wrote this, so --keras-backend can only be tensorflow."));
      dialect.backend = options_.keras_backend;
    }
    if (dialect.major == 1 || dialect.backend == "theano" || dialect.backend == "cntk") {
      Refuse(Unsupported("Keras ", checkpoint_.version, " on ", dialect.backend,
                         " wrote this. Load it in Keras 2 on TensorFlow, train a step and save it again."));
    }
    if (options_.loss == "cross_entropy") {
      checkpoint_.loss = {{"class_name", "SparseCategoricalCrossentropy"},
                          {"config", {{"from_logits", true}, {"ignore_class", -100}}}};
    } else if (const Objective given = Objective::From(Untangle(options_.loss)); !given.loss.is_null()) {
      checkpoint_.loss = given.loss;
      if (!given.loss_weights.is_null()) checkpoint_.loss_weights = given.loss_weights;
    }
    if (!options_.optimizer.is_null()) checkpoint_.optimizer_config = Untangle(options_.optimizer);
    run_.source = {
        .framework = "keras", .format = checkpoint_.format, .version = checkpoint_.version, .backend = dialect.backend};
  }

  void ReadSetup() {
    const Json& config = checkpoint_.optimizer_config;
    if (config.is_null() && checkpoint_.optimizers.empty()) Refuse(Invalid(kNoOptimizer));
    if (config.is_null())
      Refuse(
          Invalid("the file holds an optimizer's state but not its config. Give that with --optimizer FILE.json, from "
                  "keras.optimizers.serialize."));
    if (checkpoint_.optimizers.empty() && !options_.optimizer.is_null() && !options_.fresh_optimizer &&
        checkpoint_.model_config.is_null()) {
      Refuse(
          Invalid("the file holds only weights, and no optimizer state. Save the whole model with model.save; or add "
                  "--fresh-optimizer."));
    }
    if (IsOwnOptimizer(config)) return;
    OptimizerContext context{checkpoint_.dialect,
                             options_.fresh_optimizer ? std::nullopt : FirstOptimizer().generation};
    // A bare name takes its generation from the names of the stored variables.
    if (const auto& variables = FirstOptimizer().variables;
        config.is_string() && !variables.empty() && variables[0].name.ends_with("iter:0")) {
      context.generation = Generation::kLegacy;
    }
    setup_ = ReadOptimizer(config, context);
    if (FirstOptimizer().wraps_inner_optimizer && checkpoint_.dialect.keras3() && !setup_.keras3_scale_wrapper)
      WrapInDefaultLossScale(setup_);
    if (config.is_string() && !options_.optimizer.is_null()) {
      run_.Ask({"The optimizer is known only by its name. Is a setting other than its learning rate not the default?",
                "optimizer",
                {"FILE.json"},
                "The optimizer has its default settings."});
    }
    for (const std::string& fact : setup_.evidence) run_.Conclude(fact);
    run_.source.optimizer =
        absl::StrCat(setup_.optimizers[0].type->name, " (", NameOf(setup_.optimizers[0].generation), ")");
    run_.source.optimizer_config = config;
  }

  std::vector<WeightSpec> Discover() const {
    if (model_.is_null())
      Refuse(
          Invalid("the file does not hold the model's architecture. Give it with --model-config FILE.json, from "
                  "model.to_json(); or add --no-graph."));
    const auto discovered = Attempt([&] { return DiscoverWeights(model_, checkpoint_.dialect); });
    if (discovered.ok() || options_.live) return OrRefuse(discovered);
    Refuse({discovered.status().code(),
            absl::StrCat(absl::StripSuffix(discovered.status().message(), "."),
                         ". Give the same network in built-in layers with --model-config, or an exported one with "
                         "--graph, or keep only the weights and the optimizer state with --no-graph.")});
  }

  void ReadWeights() {
    std::vector<WeightBlock> blocks =
        ListWeights(checkpoint_, checkpoint_.model_config.is_null() ? model_ : Untangle(checkpoint_.model_config));
    if (from_config_) {
      if (CompleteInputShape(blocks, written_model_)) model_ = Untangle(written_model_);
      specs_ = Discover();
      if (FindUnmarkedSharing(blocks, checkpoint_.dialect, written_model_, specs_)) {
        model_ = Untangle(written_model_);
        run_.Conclude(
            "Layers of nested models with the same name and the same weights are one shared layer, not copies.");
      }
      DropRepeats(blocks, specs_.size());
    }
    unsettled_ = OrderBySlots(blocks, FirstOptimizer().variables);
    stored_ = AllWeights(blocks);
    if (stored_.empty()) Refuse(Invalid("the file holds no weights. Build the model before saving it."));
    parameter_of_.resize(stored_.size());
    if (!from_config_) {
      std::iota(parameter_of_.begin(), parameter_of_.end(), 0);
      for (const StoredWeight& weight : stored_) run_.parameters.push_back({weight.name, weight.variable.tensor});
      return;
    }
    const std::vector<size_t> positions = MatchWeights(blocks, specs_, checkpoint_.layout);
    for (size_t i = 0; i < specs_.size(); ++i) {
      parameter_of_[positions[i]] = i;
      Parameter& parameter = run_.parameters.emplace_back(specs_[i].name, stored_[positions[i]].variable.tensor);
      if (specs_[i].constraint.is_null() || !specs_[i].trainable) continue;
      parameter.constraint = At("the weight " + parameter.name,
                                [&] { return ConstraintSpec(specs_[i].constraint, std::ssize(specs_[i].shape)); });
    }
    if (std::ranges::any_of(run_.parameters, [](const Parameter& each) {
          return IsFloat(each.value.dtype()) && each.value.dtype() != DType::kFloat32;
        })) {
      run_.Assume("Weights that are not float32 keep their type in the file, but each step computes in float32.");
    }
  }

  // Without a graph, the names or links of the slots tell best which weights are trained.
  bool SeemsTrained(const StoredWeight& weight) const {
    bool slots_are_named = false;
    for (const StoredOptimizer& optimizer : checkpoint_.optimizers) {
      for (const auto& [key, tensor] : optimizer.linked_slots) {
        if (key.first == weight.variable.object) return true;
      }
      slots_are_named |= !optimizer.linked_slots.empty() && setup_.optimizers.size() == 1;
      for (const StoredVariable& slot : optimizer.variables) {
        if (slot.name.empty() || slot.tensor.shape().empty()) continue;
        if (NamesWeight(slot.name, weight.variable.name)) return true;
        slots_are_named |= setup_.optimizers[0].generation != Generation::kStandalone;
      }
    }
    return weight.seems_trainable && !slots_are_named;
  }

  TrainedWeight Trained(size_t position) const {
    const StoredVariable& variable = stored_[position].variable;
    const size_t parameter = parameter_of_[position];
    const bool stored_path = checkpoint_.dialect.keras3() && !variable.name.empty();
    return {parameter, variable.name,
            stored_path      ? variable.name
            : specs_.empty() ? stored_[position].name
                             : specs_[parameter].keras_path,
            variable.object, assembly_.uses[parameter]};
  }

  std::vector<TrainedWeight> TrainedWeights() const {
    std::vector<TrainedWeight> weights;
    std::map<std::string, size_t> position_of;
    for (size_t position = 0; position < stored_.size(); ++position) {
      position_of[stored_[position].name] = position_of[run_.parameters[parameter_of_[position]].name] = position;
      if (!options_.param_names.empty()) continue;
      if (from_config_ ? specs_[parameter_of_[position]].trainable : SeemsTrained(stored_[position]))
        weights.push_back(Trained(position));
    }
    for (const std::string& name : options_.param_names) {
      if (!position_of.contains(name))
        Refuse(Invalid("--param-names lists '", name,
                       "', which is not a weight. `onnx-resume inspect` lists their names."));
      weights.push_back(Trained(position_of[name]));
    }
    return weights;
  }

  void ReadState() {
    std::vector<TrainedWeight> weights = TrainedWeights();
    if (IsOwnOptimizer(checkpoint_.optimizer_config)) return ReadOwnState(weights);
    for (size_t position = 0; position < stored_.size(); ++position) {
      if (!stored_[position].variable.decays)
        options_.no_decay.push_back(run_.parameters[parameter_of_[position]].name);
    }
    AssignGroups(setup_, options_.no_decay, run_, weights);
    AddOptimizers(setup_, checkpoint_.dialect, weights, run_);
    if (TrainedParameters(run_).empty()) return;
    if (options_.fresh_optimizer) {
      StartAfresh();
    } else {
      const bool has_slots = std::ranges::any_of(
          FirstOptimizer().variables, [](const StoredVariable& slot) { return !slot.tensor.shape().empty(); });
      if (has_slots && !unsettled_.empty() && options_.param_names.empty()) {
        Refuse(Invalid(
            "in ", absl::StrJoin(unsettled_, ", "),
            " several sublayers have the same shapes, and this format does not keep their order, so their optimizer "
            "states cannot be told apart. List the trainable weights in the order of model.trainable_weights with "
            "--param-names (`onnx-resume inspect` lists their names), or save to .h5."));
      }
      RestoreState(checkpoint_, setup_, weights, run_);
    }
    NoteWhatFilesLack();
  }

  void ReadOwnState(const std::vector<TrainedWeight>& weights) {
    std::vector<Tensor> variables;
    for (const StoredVariable& variable : FirstOptimizer().variables) variables.push_back(variable.tensor);
    std::vector<size_t> trained(weights.size());
    std::ranges::transform(weights, trained.begin(), &TrainedWeight::parameter);
    RestoreOwnOptimizer(checkpoint_.optimizer_config, variables, trained, run_);
    if (options_.fresh_optimizer) StartAfresh();
  }

  void StartAfresh() {
    for (Optimizer& optimizer : run_.optimizers) StartFresh(optimizer, run_.parameters);
    run_.step = 0;
  }

  void NoteWhatFilesLack() {
    for (const KerasOptimizer& optimizer : setup_.optimizers) {
      if (optimizer.group.decay && !optimizer.type->addons && options_.no_decay.empty() && !options_.live) {
        run_.Ask({"Were some weights left out with exclude_from_weight_decay(), which Keras does not save?",
                  "no-decay",
                  {"GLOB"},
                  "Every trained weight decays."});
      }
    }
    if (const Dialect& dialect = checkpoint_.dialect;
        dialect.keras3() && !dialect.AtLeast(3, 4, 1) && from_config_ && !options_.live) {
      run_.Assume(
          "This Keras loses a layer's activity_regularizer when it saves, so the run has none, as after load_model. "
          "Add it in --model-config.");
    }
    if (options_.no_graph) run_.Assume("Supplied gradients are dense, and weight constraints are not applied.");
  }

  Checkpoint checkpoint_;
  ExportOptions options_;
  bool from_config_ = !options_.no_graph && options_.graph.empty() && !checkpoint_.traced;
  Json written_model_;
  Json model_;
  Assembly& assembly_;
  Run& run_;
  OptimizerSetup setup_;
  std::vector<StoredWeight> stored_;  // In Keras's order.
  std::vector<size_t> parameter_of_;  // For each of them.
  std::vector<WeightSpec> specs_;     // For each parameter, if there is a graph.
  std::vector<std::string> unsettled_;
};

}  // namespace

Reader ReaderOf(Checkpoint checkpoint) {
  return [read = std::move(checkpoint)](Assembly& assembly) mutable {
    auto reader = std::make_unique<CheckpointReader>(std::move(read), assembly);
    reader->ReadModel();
    assembly.pending = std::move(reader);
  };
}

}  // namespace onnx_resume::keras
