#include "converters/torch/export.h"

#include "converters/assemble/inference_graph.h"
#include "converters/torch/evidence.h"
#include "converters/torch/optimizer/new_optimizer.h"
#include "converters/torch/optimizer/state.h"
#include "converters/torch/trainer.h"
#include "converters/torch/weights.h"
#include "onnx_ext/run/open_order.h"

namespace onnx_resume::torch {
namespace {

class CheckpointOptimizers : public PendingOptimizers {
 public:
  CheckpointOptimizers(Checkpoint checkpoint, Assembly& assembly) : checkpoint_(std::move(checkpoint)), a_(assembly) {}

  bool StartNew(const ChosenWeights& chosen) override {
    return AddStockOptimizer(chosen[0], chosen[1], a_.options, checkpoint_);
  }

  std::vector<size_t> PlaceState() override {
    state_ = std::make_unique<StateReader>(checkpoint_, a_.options, a_.frozen, a_.run);
    a_.loop.has_stepped = HasStepped(checkpoint_, state_->HasStepped());
    a_.loop.updates = state_->updates().value_or(a_.loop.updates);
    const auto trained = Attempt([&] { return state_->Place(a_.graph.get(), &a_.binding, a_.listed_order); });
    // Where the order comes from the graph, a weight that was folded away is the likelier cause.
    if (!trained.ok() && a_.graph && !checkpoint_.order_is_known) {
      std::vector<size_t> all;
      for (size_t i = 0; i < a_.weights.size(); ++i) {
        if (MayBeParameter(a_.weights[i]) && !a_.frozen[i]) all.push_back(i);
      }
      RequireBound(a_.binding, a_.weights, all, a_.repairs->Remedy());
    }
    return trained_ = OrRefuse(trained);
  }

  void AddToRun() override {
    if (!checkpoint_.scaler.is_null()) a_.run.loss_scale = LossScaleOf(checkpoint_.scaler);
    const Json optimizers = state_->Finish(a_.uses, a_.unfrozen, a_.graph != nullptr);
    if (state_->has_open_order()) {
      a_.run.checks.push_back(OpenOrderCheck());
      a_.network->checks.push_back(a_.network->builder.Constant(0, DType::kBool));
      a_.run.Conclude("Only the module shows which weight has which optimizer state, so resume with to_torch(module).");
    }
    AskOnIdleWeights(state_->IdleWeights());
    a_.run.source.layout = {{"names", NamesToWrite()}, {"optimizers", WithoutInfinities(optimizers)}};
    if (checkpoint_.scaler.is_null()) return;
    a_.run.source.precision = "mixed_float16";
    a_.run.Assume("Each step computes in float32. Under autocast the source rounded more, and skipped other steps.");
  }

 private:
  void AskOnIdleWeights(const std::vector<size_t>& idle) {
    Strings names;
    for (const size_t weight : idle) names.push_back(a_.weights[weight].names[0]);
    if (names.empty()) return;
    a_.run.Conclude("These have never had a gradient, so they are not trained: " + SomeOf(names) + ".");
    if (a_.graph && MayHideDetach(*a_.network, idle, trained_)) {
      a_.run.Ask(
          {"In the graph, these get a gradient that they never had. If they are behind a detach(), which a graph "
           "file loses, export the live module. Or are they frozen?",
           "freeze", names});
    }
  }

  // The keys of the model's state dict, for each weight.
  std::vector<Strings> NamesToWrite() const {
    const bool has_head = std::ranges::any_of(
        a_.weights, [](const NamedWeight& weight) { return std::ranges::count(weight.names, "lm_head.weight") > 0; });
    std::vector<Strings> all;
    for (size_t i = 0; i < a_.weights.size(); ++i) {
      Strings& names = all.emplace_back(a_.weights[i].names);
      if (!checkpoint_.trainer) continue;
      // The file may have older names than the live model, from which the graph comes.
      const std::string head = has_head ? "" : TiedHeadName(*checkpoint_.trainer, a_.weights[i]);
      if (const std::string live = a_.NamesOf(i).back();
          a_.graph && !a_.binding.found[i].by_name && !IsGeneratedName(live) && head.empty())
        names = {live};
      if (!head.empty()) names.push_back(head);
    }
    return all;
  }

  Checkpoint checkpoint_;
  Assembly& a_;
  std::unique_ptr<StateReader> state_;
  std::vector<size_t> trained_;
};

// What the file says of its loop, where the user has not.
void TakeLoop(const Checkpoint& checkpoint, ExportOptions& options, Run& run) {
  if (!options.clip_global_norm) options.clip_global_norm = checkpoint.clip_global_norm;
  if (checkpoint.label_smoothing != 0 && options.loss == "cross_entropy") {
    options.loss = {{"name", "cross_entropy"}, {"kwargs", {{"label_smoothing", checkpoint.label_smoothing}}}};
    run.Conclude(absl::StrCat("The loss smooths its labels by ", checkpoint.label_smoothing, "."));
  }
  run.source.precision = checkpoint.precision;
  if (!checkpoint.precision.empty())
    run.Assume("The source computed in mixed precision. Each step here computes in float32.");
}

void Read(Checkpoint checkpoint, Assembly& assembly) {
  ExportOptions& options = assembly.options;
  Run& run = assembly.run;
  run.source = {.framework = "torch", .written_by = checkpoint.written_by};
  run.source.loop = checkpoint.loop;
  if (!options.live && !checkpoint.has_copies) TieEqualCopies(checkpoint);
  assembly.TakeWeights(checkpoint.weights);
  run.evidence = checkpoint.evidence;
  for (const OpenQuestion& question : checkpoint.questions) {
    const bool is_answered = (question.option == "schedule" && !options.schedule.is_null()) ||
                             (question.option == "clip-global-norm" && options.clip_global_norm);
    if (!is_answered) run.Ask(question);
  }
  if (checkpoint.optimizers.empty()) {
    assembly.lacks_optimizer =
        "it holds only weights, and no optimizer. Save optimizer.state_dict() with them; or start a new one with "
        "--fresh-optimizer --optimizer NAME.";
  }
  if (options.weights_only) return;
  if (!checkpoint.only_average.empty() && !checkpoint.optimizers.empty() && !options.fresh_optimizer) {
    Refuse(Invalid("its only weights, under '", checkpoint.only_average,
                   "', are an average. The optimizer's state belongs to the trained ones, which it lacks. Save those "
                   "too; or start from the average with --fresh-optimizer."));
  }
  if (options.replaces_optimizer()) {
    checkpoint.optimizers.clear();
    checkpoint.batches.reset();
    checkpoint.scaler = nullptr;
  }
  TakeTrainerArguments(checkpoint, options, run);
  TakeLoop(checkpoint, options, run);
  assembly.average = checkpoint.average;
  assembly.loop = {checkpoint.shows_no_clipping ? LoopEvidence::Clipping::kNone : LoopEvidence::Clipping::kUnknown,
                   HasStepped(checkpoint, std::nullopt), checkpoint.batches.value_or(0), checkpoint.is_lightning};
  assembly.repairs =
      RepairsOfInferenceGraph(assembly, checkpoint.trainer ? HintsOf(*checkpoint.trainer) : ModelHints());
  assembly.pending = std::make_unique<CheckpointOptimizers>(std::move(checkpoint), assembly);
}

}  // namespace

Reader ReaderOf(Checkpoint checkpoint) {
  return [read = std::move(checkpoint)](Assembly& assembly) mutable { Read(std::move(read), assembly); };
}

std::unique_ptr<PendingOptimizers> NewOptimizers(Assembly& assembly) {
  return std::make_unique<CheckpointOptimizers>(Checkpoint{.weights = assembly.weights}, assembly);
}

}  // namespace onnx_resume::torch
