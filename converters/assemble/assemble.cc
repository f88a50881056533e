#include "converters/assemble/assemble.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "converters/assemble/questions.h"
#include "converters/config/schedule_origin.h"
#include "converters/graph/batch_checks.h"
#include "converters/graph/module_names.h"
#include "onnx_ext/lower/lower.h"
#include "onnx_ext/run/build_model.h"
#include "onnx_ext/run/run_file.h"
#include "optimizers/update.h"
#include "optimizers/validate.h"

namespace onnx_resume {
namespace {

class Assembler : private Assembly {
 public:
  Assembler(const ExportOptions& given, const Vocabulary& vocabulary) : Assembly{given}, vocabulary_(vocabulary) {}

  Exported Assemble(const Reader& read) && {
    read(*this);
    if (weights.empty()) weights = WeightsOf(run);
    is_graph_alone = graph != nullptr;
    if (options.weights_only) {
      network = std::make_unique<Network>(run.parameters);
      return {std::move(run), std::move(network), lacks_optimizer.empty()};
    }
    if (!lacks_optimizer.empty() && !options.replaces_optimizer()) Refuse(Invalid(lacks_optimizer));
    if (options.fresh_optimizer && !is_graph_alone && !options.live)
      run.answers.emplace_back("The optimizer is freshly initialized, so the run does not follow its old loss curve.");

    BindGraph();
    frozen = Matching("--freeze", options.freeze);
    unfrozen = Matching("--train", is_graph_alone ? Strings() : options.train);
    if (options.replaces_optimizer()) StartNewOptimizer();
    FreezeIf(run, [&](size_t weight) { return frozen[weight]; });
    BuildNetwork(pending ? pending->PlaceState() : TrainedParameters(run));
    pending ? pending->AddToRun() : CompleteOptimizers();
    if (graph) RequireBound(binding, weights, TrainedParameters(run), repairs->Remedy());
    AddLoop();
    CarryAverage(average, options, [&](size_t weight) { return weights.at(weight).names; }, run);
    CompleteBatchChecks(*network, run);
    if (!options.optimizer.is_null()) RequireUsableOptimizers();
    return {std::move(run), std::move(network)};
  }

 private:
  void BindGraph() {
    if (options.no_graph) {
      graph.reset();
    } else if (options.graph_in_memory) {
      graph = std::make_unique<SourceGraph>(SourceGraphOf(*options.graph_in_memory));
    } else if (!options.graph.empty()) {
      graph = std::make_unique<SourceGraph>(ReadSourceGraph(options.graph));
    } else if (!graph && !network && needs_graph) {
      Refuse(Invalid(
          "the checkpoint does not hold the model's graph. Give it with --graph model.onnx, or add --no-graph. ",
          repairs->Remedy()));
    }
    const ListedNames listed = ReadListedNames(options.param_names, weights);
    listed_order = listed.order;
    if (!graph) return;
    repairs->Prepare(*graph);
    binding = Bind(*graph, weights, listed.given);
    if (std::ranges::none_of(binding.found,
                             [](const Binding::Found& found) { return found.initializer || !found.rivals.empty(); })) {
      Refuse(Invalid("no initializer of the graph has the name or the values of a weight, such as ",
                     weights.at(0).names[0], ". Export the graph from the same model. ", repairs->Remedy()));
    }
  }

  // For each weight, whether a pattern names it. Without a checkpoint, only the graph shows what it was once called.
  std::vector<bool> Matching(const std::string& option, const Strings& patterns) const {
    const auto originals =
        is_graph_alone && graph && !patterns.empty() ? OriginalNames(*graph) : std::map<std::string, std::string>();
    Globs globs(option, patterns);
    Globs trained("--train", options.train);
    std::vector<bool> matches;
    Strings unnamed;
    for (size_t i = 0; i < weights.size(); ++i) {
      Strings names = NamesOf(i);
      const auto original = originals.find(names[0]);
      if (original != originals.end() && !original->second.empty()) names.push_back(original->second);
      matches.push_back(globs.MatchAny(names));
      if (original != originals.end() && original->second.empty() && !matches.back() && !trained.MatchAny(names))
        unnamed.push_back(names[0]);
    }
    if (!unnamed.empty()) {
      Refuse(Invalid("the exporter has renamed ", SomeOf(unnamed), ", and the graph does not show whether ", option,
                     " means them. List each with ", option, " if it does, and with --train if it does not."));
    }
    globs.RequireAllUsed();
    return matches;
  }

  ChosenWeights ChooseWeights() const {
    std::set<std::string> statistics;
    for (const Node& node : graph ? graph->model.graph.nodes : std::vector<Node>()) {
      if (node.op == "BatchNormalization") statistics.insert({node.inputs.at(3), node.inputs.at(4)});
    }
    const std::vector<bool> exempt = Matching("--no-decay", options.no_decay);
    ChosenWeights chosen;
    for (size_t i = 0; i < weights.size(); ++i) {
      if (MayBeParameter(weights[i]) && !frozen[i] && !statistics.contains(NamesOf(i).back()))
        chosen[exempt[i]].push_back(i);
    }
    if (chosen[0].empty() && chosen[1].empty())
      Refuse(
          Invalid("no weight is left to train. Check --freeze; --train names tensors that were taken for constants."));
    return chosen;
  }

  void StartNewOptimizer() {
    FreezeIf(run, [](size_t) { return true; });
    run.optimizers.clear();
    const ChosenWeights chosen = ChooseWeights();
    if (!pending) pending = vocabulary_.classes(*this);
    if (pending->StartNew(chosen)) return;
    pending.reset();
    const Recipe recipe = vocabulary_.optimizer(options.optimizer);
    run.optimizers.emplace_back("optimizer", 0, recipe.steps, GroupsByDecay(recipe.group, chosen[0], chosen[1]));
    run.loss_scale = recipe.loss_scale;
  }

  void BuildNetwork(const std::vector<size_t>& trained) {
    if (graph) {
      RequireBound(binding, weights, trained, repairs->Remedy());
      if (std::ranges::any_of(trained, [&](size_t weight) { return binding.found[weight].differs; })) {
        run.Conclude(
            "The graph has different values than the checkpoint, as if from another step. The run takes the "
            "checkpoint's.");
      }
      Forward forward = BuildForward(*graph, binding, repairs->Hooks(), run);
      repairs->Finish(forward);
      if (!forward.network->loss) AddLoss(options.loss, vocabulary_.other_loss, forward, run);
      network = std::move(forward.network);
    }
    if (!network) network = std::make_unique<Network>(run.parameters);
    if (options.no_graph) run.Assume("The run has no forward graph, so your code must supply the gradients.");
    ScaleLoss();
    uses = network->loss ? UsesOf(*network) : std::vector(run.parameters.size(), Use::kDense);
    // If such a weight is trained, the fault is the graph's, and not that the loss has no use for it.
    for (size_t i = 0; i < binding.found.size(); ++i) uses[i] = binding.found[i].initializer ? uses[i] : Use::kDense;
  }

  void ScaleLoss() {
    const double factor = options.loss_factor.value_or(1);
    if (options.loss_factor && !network->loss) Refuse(Invalid("--loss-factor needs a graph, and with it a loss."));
    if (!(factor > 0 && std::isfinite(factor))) Refuse(Invalid("--loss-factor must be above 0."));
    if (factor == 1) return;
    network->loss = network->loss * factor;
    run.source.loss = kLossName;
  }

  // For those that were whole before the network was.
  void CompleteOptimizers() {
    FreezeIf(run, [&](size_t weight) {
      if (uses[weight] != Use::kUnused || options.replaces_optimizer()) return uses[weight] == Use::kUnused;
      Refuse(Invalid("the loss does not depend on ", run.parameters[weight].name,
                     ", which is trained. Check the graph and the loss."));
    });
    if (options.fresh_optimizer) run.step = 0;
    for (Optimizer& optimizer : run.optimizers) {
      if (options.fresh_optimizer) StartFresh(optimizer, run.parameters);
      for (Group& group : options.schedule.is_null() ? std::span<Group>() : optimizer.groups) {
        group.rate = {group.rate.base, vocabulary_.schedule(options.schedule, group.rate.base)};
        NoteOrigin(group.rate, {CallText(vocabulary_.schedule_call(options.schedule))}, run.source);
        group.clock = {.period = options.steps_per_epoch.value_or(1)};
      }
    }
    ValidateRun(run);
  }

  void RequireUsableOptimizers() const {
    for (const Optimizer& optimizer : run.optimizers)
      At("the optimizer", [&] { std::ranges::for_each(optimizer.groups, RequireUsableSettings); });
  }

  // What the training loop does around the optimizer.
  void AddLoop() {
    const std::vector<size_t> trained = TrainedParameters(run);
    if (trained.empty()) {
      Refuse(
          Invalid("the optimizer has no weight that the loss depends on, so there is nothing to train. Check the "
                  "loss, and what is frozen."));
    }
    const std::vector<Group>& groups = run.optimizers[0].groups;
    if (options.steps_per_epoch > 1 && groups.at(0).rate.schedules.empty())
      run.Conclude("--steps-per-epoch has no effect, since the learning rate has no schedule.");
    // Rprop reads only the signs.
    const bool ignores_scale =
        std::ranges::all_of(groups, [](const Group& group) { return group.rule.kind == "rprop" && !group.decay; });
    if (options.clip_global_norm) {
      ClipInLoop(*options.clip_global_norm, /*comes_first=*/false, run);
    } else if (loop.clipping == LoopEvidence::Clipping::kNone) {
      run.Conclude("Nothing has changed the gradients since the backward pass, so the loop does not clip.");
    } else if (loop.clipping == LoopEvidence::Clipping::kUnknown && !options.replaces_optimizer() && !ignores_scale) {
      run.Ask({options.live ? "Does it clip gradients?" : "Did it clip gradients?",
               "clip-global-norm",
               {"N"},
               "The loop neither clips gradients nor scales the loss.",
               true});
    }
    if (options.fresh_optimizer || loop.has_stepped == false) AskNothingOfNewRun(run);
    // A file does not record autocast, so weights in float32 show nothing.
    if (const DType dtype = run.parameters[trained[0]].value.dtype();
        run.source.precision.empty() && dtype != DType::kFloat32)
      run.source.precision = NameOf(dtype);
  }

  const Vocabulary& vocabulary_;
};

}  // namespace

Exported Assemble(const Reader& read, const ExportOptions& options, const Vocabulary& vocabulary) {
  return Assembler(options, vocabulary).Assemble(read);
}

void FreezeIf(Run& run, absl::FunctionRef<bool(size_t)> is_frozen) {
  for (Optimizer& optimizer : run.optimizers) {
    for (Group& group : optimizer.groups) {
      std::erase_if(group.parameters, [&](size_t index) {
        Parameter& parameter = run.parameters[index];
        if (!is_frozen(index)) return false;
        parameter = {.name = parameter.name, .value = parameter.value, .layout = parameter.layout};
        return true;
      });
    }
  }
}

void ClipInLoop(double limit, bool comes_first, Run& run) {
  if (!(limit > 0)) return;
  if (run.optimizers.size() != 1)
    Refuse(Unsupported("the run has several optimizers, and cannot clip their gradients together."));
  std::vector<Spec>& steps = run.optimizers[0].steps;
  const Spec clip = {"clip_global_norm", {{"limit", limit}, {"epsilon", 1e-6}}};
  if (const auto same = std::ranges::find(steps, clip.kind, &Spec::kind); same == steps.end()) {
    steps.insert(comes_first ? steps.begin() : steps.end(), clip);
  } else if (limit <= same->Number("limit")) {
    *same = clip;
  }
}

std::future<void> StartChecking(const Model& model) {
  constexpr size_t kLeastNodesForThread = 5000;
  const auto check = [&model] {
    ValidateTraining(model);
    CheckLowers(model);
  };
  if (model.training.at(0).algorithm.nodes.size() >= kLeastNodesForThread)
    return std::async(std::launch::async | std::launch::deferred, check);
  check();
  return std::async(std::launch::deferred, [] {});
}

Model TrainableModel(const Run& run, std::unique_ptr<Network> network) {
  Model model = BuildRunModel(run, *network);
  std::future<void> checks = StartChecking(model);
  network.reset();
  checks.get();
  return model;
}

}  // namespace onnx_resume
