#include "plugin/trainer/trainer.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/platform/process.h"
#include "base/refusal.h"
#include "onnx_ext/run/state.h"
#include "onnx_ext/run/trained.h"
#include "plugin/trainer/device_proof.h"
#include "plugin/trainer/failed_check.h"
#include "plugin/trainer/initialization.h"

namespace onnx_resume {
namespace {

constexpr const char* kNotTaken =
    ", so that step was not taken. Check the data for NaN and infinity, or lower the learning rate.";

// A loss scale that is only too large comes down within a few steps, and never this far.
constexpr int64_t kMostSkippedInARow = 50;
constexpr double kLeastLossScale = 0x1p-20;
// Below it, no gradient of a healthy run overflows in float32.
constexpr double kHarmlessLossScale = 0x1p64;

}  // namespace

std::unique_ptr<Trainer> Trainer::Create(Model model, const Options& options) {
  InitializeIfNew(model);
  const std::set<std::string> state_names = StateNames(model);
  for (const auto& [name, tensor] : InitializersOf(model)) {
    if (!state_names.contains(name)) *tensor = tensor->Owned().InMemory();
  }
  MarkAsTrained(model, options.dropout);
  std::unique_ptr<Trainer> trainer(new Trainer);
  trainer->model_ = std::move(model);
  Options& own = trainer->options_ = options;
  own.threads = platform::UsableThreads(options.threads);
  const bool is_on_device = !options.provider.IsDefault();
  if (is_on_device) own.provider = Completed(options.provider);

  TrainingStep step = trainer->Lowered();
  for (const Value input : step.data) trainer->data_inputs_.push_back(step.builder->InfoOf(input));
  trainer->model_input_count_ = step.model_input_count;
  for (const auto& [check, holds] : step.checks) trainer->check_messages_.push_back(check.message);
  trainer->takes_nan_ = step.takes_nan;
  // With a runtime's own random numbers, no two steps are alike.
  trainer->needs_proof_ = is_on_device && std::ranges::none_of(step.builder->Ancestors({step.loss}), [&](int index) {
                            return IsRandom(step.builder->node(index));
                          });
  const auto initializers = InitializersOf(trainer->model_);
  for (const TrainingStep::State& state : step.state) {
    trainer->state_names_.push_back(state.name);
    trainer->state_in_model_.push_back(initializers.at(state.name));
  }
  trainer->executor_ = (is_on_device ? NewDeviceExecutor : NewKernelExecutor)(
      trainer->model_, step, {trainer->Lowering(), own.threads, own.provider});
  trainer->model();
  return trainer;
}

TrainingStep Trainer::Lowered() const {
  TrainingStep step = options_.shapes.empty() ? LowerStep(model_, Lowering())
                                              : LowerStep(WithShapes(model_, options_.shapes), Lowering());
  if (!step.loss && options_.takes_gradients) step.loss = step.builder->Constant(0, DType::kFloat32);
  if (step.loss) return step;
  Refuse(
      Invalid("the run has no forward graph, so there is no loss to train on. Export it with --model-config; or "
              "`lower` it and feed the gradients from your own model."));
}

const Model& Trainer::model() {
  const std::span<const Tensor> state = executor_->State();
  for (size_t i = 0; i < state.size(); ++i) *state_in_model_[i] = state[i];
  return model_;
}

void Trainer::ProveOnce(std::span<const Tensor> batch) {
  if (!needs_proof_ || skipped_in_a_row_ > 0) return;
  model();
  TrainingStep step = Lowered();
  needs_proof_ = !ProveDevice(*executor_, *NewKernelExecutor(model_, step, {Lowering(), options_.threads}), batch);
}

Trainer::StepResult Trainer::Compute(std::span<const Tensor> batch, std::optional<Executor::Part> part) {
  const auto not_taken = [](const std::string& message) {
    return StepResult{NAN, NAN, Invalid(message, " That step was not taken.")};
  };
  const auto reading = Attempt([&] { return executor_->Compute(batch, part); });
  if (!reading.ok()) {
    const auto message = check_messages_.empty() ? std::nullopt : FailedCheck(model(), batch, Lowering());
    if (!message) Refuse(reading.status());
    return not_taken(*message);
  }
  if (const std::optional<size_t> failed = reading->failed_check) return not_taken(check_messages_[*failed]);
  StepResult result{reading->loss, reading->rate};
  if (!model_.graph.outputs.empty()) first_batch_.Observe(batch, result.loss);
  if (!takes_nan_ && !std::isfinite(result.loss)) result.refusal = Invalid("the loss is ", result.loss, kNotTaken);
  return result;
}

Trainer::StepResult Trainer::Step(std::span<const Tensor> batch) {
  ProveOnce(batch);
  const StepResult result = Compute(batch, {});
  return result.refusal.ok() ? Conclude(result) : result;
}

Trainer::StepResult Trainer::StepInParts(const std::vector<std::vector<Tensor>>& batches,
                                         const std::vector<double>& shares) {
  ProveOnce(batches.at(0));
  double loss = 0;
  StepResult result{};
  for (size_t part = 0; part < batches.size(); ++part) {
    result = Compute(batches[part], Executor::Part{static_cast<int64_t>(part), shares[part]});
    if (!result.refusal.ok()) return result;
    result.loss = loss += shares[part] * result.loss;
  }
  return Conclude(result);
}

Trainer::StepResult Trainer::Conclude(StepResult result) {
  const auto [spoiled, scale] = executor_->Apply(/*follows_skipped=*/skipped_in_a_row_ > 0);
  if (spoiled) {
    StepResult undone =
        Undo(Invalid("the update would put NaN or infinity into '", state_names_[*spoiled], "'", kNotTaken));
    undone.loss = result.loss;
    return undone;
  }
  if (!scale) {
    skipped_in_a_row_ = 0;
    return result;
  }
  if (skipped_in_a_row_ + 1 >= kMostSkippedInARow || *scale < kLeastLossScale) return UndoSkippedSteps();
  ++skipped_in_a_row_;
  scale_may_be_too_large_ = std::isfinite(result.loss) && *scale >= kHarmlessLossScale;
  return result;
}

Trainer::StepResult Trainer::UndoSkippedSteps() {
  return Undo(Invalid(
      "the gradients are not finite, and lowering the loss scale does not help. The steps that were skipped in a row "
      "are undone. Check the data for NaN and infinity, or lower the learning rate."));
}

Trainer::StepResult Trainer::Undo(absl::Status refusal) {
  executor_->Undo();
  return {NAN, NAN, std::move(refusal), std::exchange(skipped_in_a_row_, 0)};
}

std::optional<std::string> Trainer::Divergence() {
  if (first_batch_.batch().empty()) return std::nullopt;
  // With other weights, the batch may take a branch that the graph lacks.
  const auto reading = Attempt([&] { return executor_->Compute(first_batch_.batch(), {}); });
  return reading.ok() ? first_batch_.Divergence(reading->loss) : std::nullopt;
}

void Trainer::Restore(const Model& model) {
  const auto initializers = InitializersOf(model);
  std::vector<Tensor> state;
  for (const std::string& name : state_names_) state.push_back(*initializers.at(name));
  executor_->Restore(state);
  skipped_in_a_row_ = 0;
}

}  // namespace onnx_resume
