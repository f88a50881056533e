#include "converters/torch/export.h"

#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>

#include <algorithm>

#include "base/refusal.h"
#include "converters/assemble/questions.h"
#include "converters/graph/module_names.h"
#include "converters/torch/evidence.h"
#include "converters/torch/import.h"
#include "converters/torch/losses.h"
#include "converters/torch/optimizer/new_optimizer.h"
#include "converters/torch/optimizer/state.h"
#include "converters/torch/trainer.h"
#include "converters/torch/weights.h"
#include "onnx_ext/run/build_model.h"

namespace onnx_resume::torch {
namespace {

constexpr const char* kExportCall =
    "This call keeps every parameter: torch.onnx.export(copy.deepcopy(model), (example,), \"graph.onnx\", "
    "dynamo=False, "
    "training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False, opset_version=17, input_names=[\"x\"], "
    "dynamic_axes={\"x\": {0: \"batch\"}}). "
    "If the forward pass does not use a weight, hold it with --freeze.";

// As people write one: 0.1, 0.05.
bool HasOneDigit(double number) {
  const double scaled = number / std::pow(10, std::floor(std::log10(number * 1.001)));
  return std::abs(scaled - std::round(scaled)) < 1e-3;
}

class Exporter {
 public:
  Exporter(Checkpoint checkpoint, std::optional<SourceGraph> graph, ExportOptions options)
      : checkpoint_(std::move(checkpoint)),
        graph_(graph ? std::make_unique<SourceGraph>(*std::move(graph)) : nullptr),
        options_(std::move(options)),
        weights_(checkpoint_.weights),
        graph_only_(graph_ != nullptr) {}

  Exported Export() && {
    run_.source = {{"framework", graph_only_ ? "onnx" : "torch"},
                   {"format", checkpoint_.format},
                   {"written_by", checkpoint_.written_by}};
    if (!options_.live) TieEqualCopies(checkpoint_);
    run_.evidence = checkpoint_.evidence;
    for (const OpenQuestion& question : checkpoint_.questions) {
      if (question.option != "schedule" || options_.schedule.is_null()) run_.Ask(question);
    }
    for (size_t i = 0; i < weights_.size(); ++i) {
      run_.parameters.push_back({weights_[i].names[0], weights_[i].value});
      for (const std::string& name : weights_[i].names) index_of_[name] = i;
    }
    if (options_.weights_only)
      return {run_, std::make_unique<Network>(run_.parameters), !checkpoint_.optimizers.empty()};
    const bool starts_new = CheckForOptimizer();
    TakeTrainerArguments(checkpoint_, options_, run_);
    const Strings listed = BindGraph();
    frozen_ = Matching("--freeze", options_.freeze);
    goes_on_ = Matching("--train", graph_only_ ? Strings() : options_.train);

    std::array<std::vector<size_t>, 2> chosen;
    if (starts_new) chosen = ChooseWeights();
    const bool stock = !starts_new || AddStockOptimizer(chosen[0], chosen[1], options_, checkpoint_);
    StateReader state(checkpoint_, options_, frozen_, run_);
    const std::optional<bool> has_stepped = HasStepped(checkpoint_, state.HasStepped());
    norm_modes_ = {has_stepped, state.updates().value_or(checkpoint_.batches.value_or(0)), checkpoint_.is_lightning};
    std::vector<size_t> trained = stock ? PlaceState(state, listed) : chosen[0];
    if (!stock) trained.insert(trained.end(), chosen[1].begin(), chosen[1].end());
    std::unique_ptr<Network> network = graph_ ? BuildNetwork(trained) : std::make_unique<Network>(run_.parameters);
    const std::vector<Use> uses = graph_ ? UsesOf(*network) : std::vector(weights_.size(), Use::kDense);

    Json layout;
    if (stock) {
      layout = state.Finish(uses, goes_on_, graph_ != nullptr);
      AskOnIdleWeights(state.IdleWeights(), trained, *network);
    } else {
      for (std::vector<size_t>& group : chosen)
        std::erase_if(group, [&](size_t weight) { return uses[weight] == Use::kUnused; });
      AddRecipeOptimizer(chosen[0], chosen[1], options_, run_);
    }
    AddSurroundings(starts_new);
    if (options_.fresh_optimizer || has_stepped == false) AskNothingOfNewRun(run_);
    if (stock) KeepLayout(NamesToWrite(), layout, run_);
    return {std::move(run_), std::move(network)};
  }

 private:
  // Returns whether the run gets a new optimizer.
  bool CheckForOptimizer() {
    const bool replaces = options_.fresh_optimizer && !options_.optimizer.is_null();
    if (graph_only_ && !replaces)
      Refuse(
          Invalid("this is a model without an optimizer. To start a run on it, add --optimizer NAME and --loss NAME."));
    if (checkpoint_.optimizers.empty() && !replaces) {
      Refuse(
          Invalid("it holds only weights, and no optimizer. Save optimizer.state_dict() with them; or start a new one "
                  "with --fresh-optimizer --optimizer NAME."));
    }
    if (!checkpoint_.only_average.empty() && !options_.fresh_optimizer) {
      Refuse(Invalid("its only weights, under '", checkpoint_.only_average,
                     "', are an average. The optimizer's state belongs to the trained ones, which it lacks. Save those "
                     "too; or go on from the average with --fresh-optimizer."));
    }
    if (options_.fresh_optimizer && !graph_only_)
      run_.answers.emplace_back("The optimizer starts afresh, and the run leaves its old loss curve.");
    if (!replaces) return false;
    checkpoint_.optimizers.clear();
    checkpoint_.batches.reset();
    checkpoint_.scaler = nullptr;
    return true;
  }

  // Returns the optimizer's order, if --param-names gives it.
  Strings BindGraph() {
    if (options_.no_graph) {
      graph_.reset();
    } else if (!graph_only_) {
      if (options_.graph.empty())
        Refuse(
            Invalid("a PyTorch checkpoint does not hold the model's graph. Give it with --graph model.onnx, or add "
                    "--no-graph. ",
                    kExportCall));
      graph_ = std::make_unique<SourceGraph>(ReadSourceGraph(options_.graph));
      FillInputs(*graph_, weights_);
    }
    const auto [listed, given] = ReadListedNames(options_.param_names, weights_);
    if (!graph_) return listed;
    graph_is_mended_ = graph_->model.metadata.erase("onnx_resume.mended") > 0;
    binding_ = Bind(*graph_, weights_, given);
    if (std::ranges::none_of(binding_.found,
                             [](const Binding::Found& found) { return found.initializer || !found.rivals.empty(); })) {
      Refuse(Invalid("no initializer of the graph has the name or the values of a weight, such as ",
                     weights_.at(0).names[0], ". Export the graph from the same model. ", kExportCall));
    }
    return listed;
  }

  // Its names in the checkpoint and in the graph.
  Strings NamesOf(size_t weight) const {
    Strings names = weights_[weight].names;
    if (const auto index = graph_ ? binding_.found[weight].initializer : std::nullopt)
      names.push_back(graph_->model.graph.initializers[*index].name);
    return names;
  }

  // For each weight, whether a pattern names it. Without a checkpoint, only the graph shows what it was once called.
  std::vector<bool> Matching(const std::string& option, const Strings& patterns) const {
    const auto originals =
        graph_only_ && graph_ && !patterns.empty() ? OriginalNames(*graph_) : std::map<std::string, std::string>();
    Globs globs(option, patterns);
    Globs trained("--train", options_.train);
    std::vector<bool> matches;
    Strings unnamed;
    for (size_t i = 0; i < weights_.size(); ++i) {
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

  // For a new optimizer: those with weight decay, and those without.
  std::array<std::vector<size_t>, 2> ChooseWeights() {
    std::set<std::string> statistics;
    for (const Node& node : graph_ ? graph_->model.graph.nodes : std::vector<Node>()) {
      if (node.op == "BatchNormalization") statistics.insert({node.inputs.at(3), node.inputs.at(4)});
    }
    const std::vector<bool> exempt = Matching("--no-decay", options_.no_decay);
    std::array<std::vector<size_t>, 2> chosen;
    for (size_t i = 0; i < weights_.size(); ++i) {
      if (MayBeParameter(weights_[i]) && !frozen_[i] && !statistics.contains(NamesOf(i).back()))
        chosen[exempt[i]].push_back(i);
    }
    if (chosen[0].empty() && chosen[1].empty())
      Refuse(
          Invalid("no weight is left to train. Check --freeze; --train names tensors that were taken for constants."));
    return chosen;
  }

  std::vector<size_t> PlaceState(StateReader& state, const Strings& listed) {
    const auto trained = Attempt([&] { return state.Place(graph_.get(), &binding_, listed); });
    // Where the order comes from the graph, a weight that was folded away is the likelier cause.
    if (!trained.ok() && graph_ && !checkpoint_.order_is_known) {
      std::vector<size_t> all;
      for (size_t i = 0; i < weights_.size(); ++i) {
        if (MayBeParameter(weights_[i]) && !frozen_[i]) all.push_back(i);
      }
      RequireBound(binding_, weights_, all, kExportCall);
    }
    return OrRefuse(trained);
  }

  std::optional<size_t> BatchCounterOf(size_t running_mean) const {
    const auto found = index_of_.find(
        absl::StrCat(absl::StripSuffix(weights_[running_mean].names[0], "running_mean"), "num_batches_tracked"));
    return found != index_of_.end() && weights_[found->second].value.shape().empty() ? std::optional(found->second)
                                                                                     : std::nullopt;
  }

  void AskOnIdleWeights(const std::vector<size_t>& idle, const std::vector<size_t>& trained, const Network& network) {
    Strings names;
    for (const size_t weight : idle) names.push_back(weights_[weight].names[0]);
    if (names.empty()) return;
    run_.Conclude("These have never had a gradient, so they are not trained: " + SomeOf(names) + ".");
    if (graph_ && MayHideDetach(network, idle, trained)) {
      run_.Ask(
          {"In the graph, these get a gradient that they never had. If they are behind a detach(), which a graph "
           "file loses, export the live module. Or are they frozen?",
           "freeze", names});
    }
  }

  BatchNormUse UseOfBatchNorm(const Node& node, size_t running_mean) {
    BatchNormUse use{.trains = node.Int("training_mode") != 0, .momentum = node.Get("momentum", 0.9F)};
    if (running_mean >= weights_.size()) return use;
    normalized_.insert(running_mean);
    use.unbiased = graph_->from_torch();
    use.counter = BatchCounterOf(running_mean);
    const double batches = use.counter ? weights_[*use.counter].value.Item() : 0;
    if (!graph_->in_training_mode && !graph_is_mended_ && (use.counter || graph_only_)) use.trains = true;
    if (frozen_[running_mean]) use.trains = false;
    if (use.trains && !options_.live && !goes_on_[running_mean]) {
      const auto seen = use.counter ? std::optional(weights_[*use.counter].value.ToInts()[0]) : std::nullopt;
      use.trains = norm_modes_.SeemsToTrain(weights_[running_mean].names[0], seen, run_);
    }
    // For momentum=None the exporter writes the share of the next batch.
    if (use.trains && use.counter && batches > 0 && std::abs((1 - use.momentum) * (batches + 1) - 1) < 1e-3) {
      use.cumulative = !HasOneDigit(1 - use.momentum);
      if (use.cumulative) {
        run_.Conclude("Batch normalization has momentum=None.");
      } else {
        run_.Ask({"Does batch normalization have momentum=None? Then export the graph at another step.",
                  "",
                  {},
                  absl::StrCat("Batch normalization has momentum=", 1 - use.momentum, ".")});
      }
    }
    return use;
  }

  std::optional<int64_t> PaddingRowOf(size_t table, std::set<std::string>& used) {
    if (table >= weights_.size()) return std::nullopt;
    const Parameter& parameter = run_.parameters[table];
    const int64_t rows = parameter.value.shape()[0];
    for (const std::string& given : options_.padding_rows) {
      const size_t split = given.rfind('=');
      int64_t row = 0;
      if (!Globs("", {given.substr(0, split)}).MatchAny(NamesOf(table))) continue;
      used.insert(given);
      if (given.ends_with("=none")) return std::nullopt;
      if (!absl::SimpleAtoi(given.substr(split + 1), &row) || row < -rows || row >= rows)
        Refuse(Invalid("--padding-idx '", given, "' must end in =ROW, with a row of the table, or in =none."));
      return row < 0 ? row + rows : row;
    }
    if (!graph_->from_torch() || frozen_[table] || graph_is_mended_) return std::nullopt;
    const std::optional<int64_t> row =
        FindPaddingRow(parameter, checkpoint_.trainer ? PaddingToken(*checkpoint_.trainer, rows) : std::nullopt);
    if (row) {
      run_.Conclude(
          absl::StrCat("Row ", *row, " of ", parameter.name, " has never had a gradient, so it is the padding_idx."));
    } else if (!EachRowHasHadGradients(parameter)) {
      run_.Ask({"Does " + parameter.name + " have a padding_idx, which exporters lose?",
                "padding-idx",
                {parameter.name + "=ROW"},
                parameter.name + " has no padding_idx."});
    }
    return row;
  }

  // State that the forward pass moves, and that this graph would leave behind.
  void RequireBuffers() const {
    for (size_t i = 0; i < weights_.size(); ++i) {
      const std::string& name = weights_[i].names[0];
      if (frozen_[i]) continue;
      if (name.ends_with("weight_u") || name.ends_with("._u"))
        Refuse(Unsupported("spectral normalization moves ", name,
                           " in every forward pass, and no exporter keeps that. Remove it from the model."));
      const std::optional<size_t> counter = name.ends_with("running_mean") ? BatchCounterOf(i) : std::nullopt;
      if (counter && weights_[*counter].value.Item() > 0 && !normalized_.contains(i)) {
        Refuse(Invalid("no BatchNormalization node reads ", name,
                       ". The exporter has folded that layer for inference. ", kExportCall));
      }
    }
  }

  std::unique_ptr<Network> BuildNetwork(const std::vector<size_t>& trained) {
    RequireBound(binding_, weights_, trained, kExportCall);
    if (std::ranges::any_of(trained, [&](size_t weight) { return binding_.found[weight].differs; })) {
      run_.Conclude(
          "The graph has other values than the checkpoint, as if from another step. The run takes the checkpoint's.");
    }
    std::set<std::string> used;
    Forward forward = BuildForward(*graph_, binding_,
                                   {[&](const Node& node, size_t mean, int64_t) { return UseOfBatchNorm(node, mean); },
                                    [&](size_t table) { return PaddingRowOf(table, used); },
                                    graph_is_mended_ && options_.loss == kLossName ? kLossName : ""},
                                   run_);
    for (const std::string& given : options_.padding_rows) {
      if (!used.contains(given))
        Refuse(Invalid("--padding-idx '", given, "' names no table that the graph looks up. Its form is NAME=ROW."));
    }
    RequireBuffers();
    if (const std::string setting = checkpoint_.trainer ? DropoutSetting(*checkpoint_.trainer) : "";
        !setting.empty() && !forward.has_dropout) {
      Refuse(Invalid("the model has dropout (", setting,
                     " in config.json), which the exporter has removed from the graph. ", kExportCall));
    }
    norm_modes_.Ask(options_.fresh_optimizer, run_);
    if (!graph_is_mended_) {
      const std::string lost = graph_->in_training_mode ? "dropout inside attention" : "dropout";
      run_.Ask(
          {"Does the model use detach(), " + lost +
               ", or a buffer that its forward pass moves? A graph file loses those. Then load the checkpoint into "
               "the module, and export that from Python.",
           "",
           {},
           "The model trains as its graph computes, with no detach(), " + lost + " or moving buffer that it lacks."});
    }
    AddLoss(options_.loss, forward, run_);
    if (const double factor = options_.loss_factor.value_or(1); factor != 1) {
      if (!(factor > 0 && std::isfinite(factor))) Refuse(Invalid("--loss-factor must be above 0."));
      forward.network->loss = forward.network->loss * factor;
      run_.source["loss"] = DumpJson(kLossName);
    }
    return std::move(forward.network);
  }

  void AddSurroundings(bool starts_new) {
    Optimizer& optimizer = run_.optimizers.at(0);
    if (std::ranges::all_of(optimizer.groups, [](const Group& group) { return group.parameters.empty(); })) {
      Refuse(
          Invalid("the optimizer has no weight that the loss depends on, so there is nothing to train. Check --loss "
                  "and --freeze."));
    }
    if (options_.steps_per_epoch > 1 && optimizer.groups[0].rate.schedules.empty())
      run_.Conclude("--steps-per-epoch changes nothing, since the rate has no schedule.");
    if (options_.loss_factor && !graph_) Refuse(Invalid("--loss-factor needs a graph, and with it a loss."));
    if (options_.clip_global_norm > 0) optimizer.steps.push_back(ClipGlobalNorm(options_.clip_global_norm.value_or(0)));
    // Rprop reads only the signs.
    const bool ignores_scale = std::ranges::all_of(
        optimizer.groups, [](const Group& group) { return group.rule.kind == "rprop" && !group.decay; });
    if (checkpoint_.shows_no_clipping && !options_.clip_global_norm) {
      run_.Conclude("Nothing has changed the gradients since the backward pass, so the loop does not clip.");
    } else if (!options_.clip_global_norm && !starts_new && !ignores_scale) {
      run_.Ask({options_.live ? "Does it clip gradients?" : "Did it clip gradients?",
                "clip-global-norm",
                {"N"},
                "The loop neither clips gradients nor scales the loss.",
                true});
    }
    if (!graph_) run_.Assume("The run has no forward graph. Gradients come from outside.");
    if (checkpoint_.scaler.is_null()) return;
    run_.loss_scale = LossScaleOf(checkpoint_.scaler);
    run_.Assume("Each step computes in float32. Under autocast the source rounded more, and skipped other steps.");
  }

  // The keys of the model's state dict, for each weight.
  std::vector<Strings> NamesToWrite() const {
    std::vector<Strings> all;
    for (size_t i = 0; i < weights_.size(); ++i) {
      Strings& names = all.emplace_back(weights_[i].names);
      if (!checkpoint_.trainer) continue;
      // The file may have older names than the live model, from which the graph comes.
      const std::string head =
          index_of_.contains("lm_head.weight") ? "" : TiedHeadName(*checkpoint_.trainer, weights_[i]);
      if (const std::string live = NamesOf(i).back();
          graph_ && !binding_.found[i].by_name && !IsGeneratedName(live) && head.empty())
        names = {live};
      if (!head.empty()) names.push_back(head);
    }
    return all;
  }

  Checkpoint checkpoint_;
  std::unique_ptr<SourceGraph> graph_;
  ExportOptions options_;
  const std::vector<NamedWeight>& weights_;
  bool graph_only_;
  bool graph_is_mended_ = false;  // The Python package exported it, with nothing lost.
  Run run_;
  Binding binding_;
  std::map<std::string, size_t> index_of_;
  std::vector<bool> frozen_;
  std::set<size_t> normalized_;  // Running means that a node reads.
  std::vector<bool> goes_on_;    // Named with --train.
  NormModes norm_modes_;
};

}  // namespace

Exported Export(Checkpoint checkpoint, ExportOptions options) {
  return Exporter(std::move(checkpoint), std::nullopt, std::move(options)).Export();
}

Exported StartOnGraph(const std::filesystem::path& path, ExportOptions options) {
  SourceGraph graph = ReadSourceGraph(path);
  return At(path.string(), [&] {
    Globs train("--train", options.train);
    Checkpoint checkpoint{"ONNX model", graph.model.producer, WeightsOfGraph(graph, train)};
    train.RequireAllUsed();
    if (checkpoint.weights.empty())
      Refuse(Invalid("the model has no initializer that looks like a weight. Name those to train with --train GLOB."));
    options.fresh_optimizer = true;
    return Exporter(std::move(checkpoint), std::move(graph), options).Export();
  });
}

}  // namespace onnx_resume::torch
