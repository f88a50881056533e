#include "converters/onnx/training_artifacts.h"

#include <absl/strings/strip.h>

#include <set>

#include "base/folder.h"
#include "converters/containers/training_checkpoint.h"
#include "onnx_ext/proto/model_file.h"
#include "optimizers/update.h"

namespace onnx_resume {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTrainingModel = "training_model.onnx";
// What an optimizer has until the loop sets another.
constexpr float kDefaultRate = 1e-3F;

std::vector<fs::path> FilesIn(const fs::path& folder, absl::FunctionRef<bool(const fs::path&)> is_wanted) {
  std::set<fs::path> files;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (IsFile(entry) && is_wanted(entry)) files.insert(entry);
  }
  return {files.begin(), files.end()};
}

bool IsTrainingModel(const fs::path& file) { return file.string().ends_with(kTrainingModel); }
bool IsCheckpointFile(const fs::path& file) { return LooksLikeTrainingCheckpoint(Bytes::MapFile(file).view()); }

Strings NamesOfFiles(const std::vector<fs::path>& files) {
  Strings names;
  for (const fs::path& file : files) names.push_back(file.filename());
  return names;
}

// The artifacts' own checkpoint has no optimizer state, and one that the loop saved may lie beside it.
TrainingCheckpoint CheckpointIn(const fs::path& folder) {
  std::vector<fs::path> files;
  TrainingCheckpoint chosen;
  for (const fs::path& file : FilesIn(folder, IsCheckpointFile)) {
    TrainingCheckpoint each = At(file.filename().string(), [&] { return ReadTrainingCheckpoint(file); });
    if (each.has_only_names) continue;
    if (files.size() == 1 && chosen.groups.empty() && !each.groups.empty() && files[0].string().ends_with("checkpoint"))
      files.clear();
    if (!files.empty() && !chosen.groups.empty() && each.groups.empty() && file.string().ends_with("checkpoint"))
      continue;
    files.push_back(file);
    chosen = std::move(each);
  }
  if (files.size() != 1)
    Refuse(Invalid("the folder has ", files.size(), " checkpoints (", SomeOf(NamesOfFiles(files)),
                   "). Give the file of one."));
  return chosen;
}

// All that comes before "training_model.onnx" in that file's path.
std::string PrefixOfArtifacts(const fs::path& folder, const fs::path& graph) {
  const std::vector<fs::path> found = graph.empty() ? FilesIn(folder, IsTrainingModel) : std::vector{graph};
  if (found.size() != 1 || !IsTrainingModel(found[0])) {
    Refuse(
        Invalid("its folder has no set of models, or several. Give one training_model.onnx with --graph, in a folder "
                "with its eval_model.onnx and optimizer_model.onnx."));
  }
  return std::string(absl::StripSuffix(found[0].string(), kTrainingModel));
}

Optimizer OptimizerOfModel(const Model& model) {
  Optimizer optimizer{"optimizer"};
  for (const Node& node : model.graph.nodes) {
    if (node.op == "InplaceClipGradNorm" && optimizer.groups.empty()) {
      optimizer.steps.push_back(
          {"clip_global_norm", {{"limit", double{node.Get("max_norm", 1.0F)}}, {"epsilon", 1e-6}}});
    } else if (node.op == "SGDOptimizerV2") {
      optimizer.groups.push_back({"optimizer", {"sgd"}, {}});
    } else if (node.op == "AdamWOptimizer" && node.Int("correct_bias", 1) == 1) {
      const bool is_as_torch = node.Int("adam_mode") == 0;
      Group& group = optimizer.groups.emplace_back("optimizer", Spec{"adam"});
      group.rule.settings = {{"beta1", double{node.Get("alpha", 0.9F)}},
                             {"beta2", double{node.Get("beta", 0.999F)}},
                             {"epsilon", double{node.Get("epsilon", 1e-8F)}},
                             {"epsilon_at", is_as_torch ? "corrected" : "raw"}};
      const double decay = node.Get("weight_decay", 1e-2F);
      if (decay != 0 && is_as_torch) group.decay = {"rate_scaled", {decay}};
      if (decay != 0 && !is_as_torch) group.rule.settings["decay_after"] = decay;
    } else {
      Refuse(Unsupported("its optimizer has ", node.op, node.op == "AdamWOptimizer" ? " without bias correction" : "",
                         ", which a run cannot. Start a new optimizer with --fresh-optimizer --optimizer NAME."));
    }
  }
  if (optimizer.groups.size() != 1) Refuse(Corrupt("optimizer_model.onnx does not have one optimizer."));
  return optimizer;
}

// The eval model is the user's own graph with its training modes switched off. The training model still has them, among
// operators that only ONNX Runtime knows.
void RestoreTrainingModes(const Model& training, Graph& graph) {
  std::map<std::string, const Node*> twins;
  for (const Node& node : training.graph.nodes) {
    for (const std::string& output : node.outputs) twins[output] = &node;
  }
  const auto initializers = InitializersOf(training);
  for (Node& node : graph.nodes) {
    const auto twin = node.outputs.empty() ? twins.end() : twins.find(node.outputs[0]);
    if (node.op == "BatchNormalization") {
      const bool trains = twin == twins.end()
                              ? node.outputs.size() > 1
                              : twin->second->op == "BatchNormInternal" || twin->second->Int("training_mode") != 0;
      if (trains) node.attributes["training_mode"] = 1;
      node.outputs.resize(trains ? 3 : 1);
    }
    if (node.op != "Dropout") continue;
    // A fused dropout has its mode last too.
    const bool has_mode = node.inputs.size() > 2;
    const auto mode = has_mode && twin != twins.end() && !twin->second->inputs.empty()
                          ? initializers.find(twin->second->inputs.back())
                          : initializers.end();
    const bool is_on = has_mode && twin != twins.end() && twin->second->op.ends_with("Dropout") &&
                       (mode == initializers.end() || mode->second->count() != 1 || mode->second->Item() != 0);
    if (!is_on && has_mode && twin != twins.end() && !twin->second->op.ends_with("Dropout"))
      Refuse(Unsupported("the training model does not show whether ", node.Label(), " is on."));
    node.inputs.resize(3);
    node.inputs[2] = node.outputs.at(0) + "/training";
    graph.initializers.push_back({node.inputs[2], Tensor::Scalar(DType::kBool, is_on)});
  }
}

// The blocks that add the loss number their nodes, as in "onnx::Sub::3". What they read of the model is its output.
void ServePredictions(Graph& graph) {
  std::set<std::string> of_model;
  std::set<std::string> served;
  for (const ValueInfo& output : graph.outputs) served.insert(output.name);
  for (const Node& node : graph.nodes) {
    if (!node.name.starts_with("onnx::") || node.name.rfind("::") == node.name.find("::")) {
      of_model.insert(node.outputs.begin(), node.outputs.end());
      continue;
    }
    for (const std::string& input : node.inputs) {
      if (of_model.contains(input) && served.insert(input).second) graph.outputs.push_back({input, {DType::kFloat32}});
    }
  }
}

class ArtifactRepairs : public GraphRepairs {
 public:
  explicit ArtifactRepairs(std::string hidden_output) : hidden_output_(std::move(hidden_output)) {}

  ForwardHooks Hooks() override { return {.hidden_output = hidden_output_}; }
  // The gradient starts from ones.
  void Finish(Forward& forward) override { forward.network->loss = Sum(forward.outputs.at(0)); }

 private:
  std::string hidden_output_;
};

void TakeGraph(const std::string& prefix, Assembly& assembly) {
  Model model = ReadModel(prefix + "eval_model.onnx");
  if (model.graph.outputs.empty()) Refuse(Corrupt("eval_model.onnx has no output."));
  RestoreTrainingModes(ReadModel(absl::StrCat(prefix, kTrainingModel)), model.graph);
  ServePredictions(model.graph);
  for (const Parameter& parameter : assembly.run.parameters) {
    const auto input = std::ranges::find(model.graph.inputs, parameter.name, &ValueInfo::name);
    if (input == model.graph.inputs.end()) continue;
    if (input->type.shape != parameter.value.shape())
      Refuse(Invalid(parameter.name, " has another shape in eval_model.onnx. Give the artifacts of the same model."));
    model.graph.inputs.erase(input);
    model.graph.initializers.push_back({parameter.name, parameter.value});
  }
  // It is no longer that exporter's graph alone.
  model.producer = "onnxruntime.training";
  const std::string hidden = model.graph.outputs.size() > 1 ? model.graph.outputs[0].name : "";
  assembly.graph = std::make_unique<SourceGraph>(At("eval_model.onnx", [&] { return SourceGraphOf(model); }));
  assembly.repairs = std::make_unique<ArtifactRepairs>(hidden);
}

// A checkpoint has only the rate that a scheduler started from.
double RateOf(const TrainingCheckpoint& checkpoint, ExportOptions& options, Run& run) {
  const double first = checkpoint.groups.empty() ? kDefaultRate : checkpoint.groups[0].first_rate;
  if (options.schedule.is_null()) {
    run.Ask(
        {"Did it have a scheduler? LinearLRScheduler is linear:warmup=N,total=N. Its Python class exchanges the two "
         "counts, so there the warm-up lasts total_step_count.",
         "schedule",
         {"KIND:KEY=VALUE,..."},
         first == kDefaultRate || options.learning_rate ? "The learning rate is constant." : ""});
  }
  if (!options.learning_rate && first == kDefaultRate) {
    run.Ask({"Did it call set_learning_rate, which a checkpoint does not record?",
             "learning-rate",
             {"N"},
             "The learning rate is the default, 0.001."});
  }
  if (TextMember(options.schedule, "name") == "hold") options.schedule = nullptr;
  return options.learning_rate.value_or(first);
}

void TakeOptimizer(const std::string& prefix, const TrainingCheckpoint& checkpoint, Assembly& assembly) {
  Run& run = assembly.run;
  Optimizer optimizer = OptimizerOfModel(ReadModel(prefix + "optimizer_model.onnx"));
  Group& group = optimizer.groups[0];
  const bool is_adam = group.rule.kind == "adam";
  run.source.optimizer = is_adam ? "AdamW" : "SGD";
  const bool needs_count =
      !assembly.options.schedule.is_null() && TextMember(assembly.options.schedule, "name") != "hold";
  if (checkpoint.groups.empty() && (is_adam || needs_count) && !assembly.options.fresh_optimizer) {
    Refuse(Invalid("it has no optimizer state. Save it with include_optimizer_state=True; or add --fresh-optimizer."));
  }
  if (checkpoint.groups.size() > 1)
    Refuse(Unsupported("it has several optimizer groups, which ONNX Runtime never uses."));
  group.rate.base = RateOf(checkpoint, assembly.options, run);
  for (size_t i = 0; i < checkpoint.trained.size(); ++i) group.parameters.push_back(i);
  StartFresh(optimizer, run.parameters);
  for (const TrainingCheckpoint::OptimizerState& state : checkpoint.groups) {
    run.step = optimizer.count = state.step;
    for (const size_t index : is_adam ? group.parameters : std::vector<size_t>()) {
      Parameter& parameter = run.parameters[index];
      const auto own = state.moments.find(parameter.name);
      if (own == state.moments.end() || !own->second.contains("momentum0") || !own->second.contains("momentum1"))
        Refuse(Invalid("it has no moments for ", parameter.name, ". Give the artifacts that it was trained with."));
      parameter.slots = {{"m", own->second.at("momentum0")}, {"v", own->second.at("momentum1")}};
    }
  }
  run.optimizers.push_back(optimizer);
}

}  // namespace

bool IsTrainingArtifacts(const Input& input) {
  return LooksLikeTrainingCheckpoint(input.bytes.view()) || !FilesIn(input.path, IsTrainingModel).empty();
}

Reader OpenTrainingArtifacts(const Input& input, const ExportOptions& /*options*/) {
  const bool is_file = IsFile(input.path);
  const TrainingCheckpoint checkpoint = is_file ? ReadTrainingCheckpoint(input.path) : CheckpointIn(input.path);
  if (checkpoint.has_only_names || checkpoint.trained.empty())
    Refuse(Invalid("it is a nominal checkpoint, or has no trained weights. Give one that the loop saved."));
  return [checkpoint, folder = is_file ? fs::absolute(input.path).parent_path() : input.path](Assembly& assembly) {
    ExportOptions& options = assembly.options;
    assembly.run.source = {.framework = "onnx"};
    for (const auto* weights : {&checkpoint.trained, &checkpoint.frozen}) {
      for (const auto& [name, tensor] : *weights) assembly.run.parameters.push_back({name, tensor});
    }
    if (options.weights_only) return;
    const std::string prefix = PrefixOfArtifacts(folder, std::exchange(options.graph, {}));
    if (!options.replaces_optimizer() && !options.optimizer.is_null())
      Refuse(Invalid("optimizer_model.onnx has the optimizer. For another one, add --fresh-optimizer."));
    if (!options.replaces_optimizer()) TakeOptimizer(prefix, checkpoint, assembly);
    for (const NamedTensor& frozen : options.replaces_optimizer() ? checkpoint.frozen : std::vector<NamedTensor>())
      options.freeze.push_back(frozen.name);
    if (!options.no_graph) TakeGraph(prefix, assembly);
  };
}

}  // namespace onnx_resume
