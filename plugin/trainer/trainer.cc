#include "plugin/trainer/trainer.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "base/platform/process.h"
#include "base/refusal.h"
#include "onnx_ext/run/run_file.h"
#include "onnx_ext/run/state.h"
#include "onnx_ext/run/trained.h"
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
  TrainingStep step = LowerStep(model, {.dropout = options.dropout, .obeys_checks = true, .fed = options.fed});
  if (!step.loss && options.takes_gradients) step.loss = step.builder->Constant(0, DType::kFloat32);
  if (!step.loss) {
    Refuse(Invalid(
        "the run has no forward graph, so there is no loss to train on. Export it with --model-config; or `lower` it "
        "and feed the gradients from your own model."));
  }
  std::unique_ptr<Trainer> trainer(new Trainer);
  for (const Value input : step.data) trainer->data_inputs_.push_back(step.builder->InfoOf(input));
  trainer->model_input_count_ = step.model_input_count;
  trainer->lowering_ = {.dropout = options.dropout, .fed = options.fed};
  for (const auto& [check, holds] : step.checks) trainer->check_messages_.push_back(check.message);
  trainer->threads_ = platform::UsableThreads(options.threads);
  trainer->engine_ = trainer->EngineFor(step, {});

  const auto initializers = InitializersOf(model);
  for (const TrainingStep::State& state : step.state) {
    trainer->state_names_.push_back(state.name);
    *initializers.at(state.name) = trainer->tensors_.emplace_back(trainer->buffers_.emplace_back(state.saved).tensor());
  }
  for (const Tensor& constant : trainer->engine_.split.constants) trainer->tensors_.push_back(constant.InMemory());
  MarkAsTrained(model, options.dropout);
  trainer->model_ = std::move(model);
  trainer->FindWhatCanGoBad();
  return trainer;
}

Trainer::Engine Trainer::EngineFor(TrainingStep& step, const Values& also) const {
  Engine engine{Split(step, also), nullptr, nullptr};
  step.builder.reset();
  engine.session = Session::Create(std::exchange(engine.split.front, {}), threads_);
  engine.kernel =
      std::make_unique<Kernel>(*engine.split.update, engine.split.assignments, platform::UsableThreads(threads_));
  return engine;
}

void Trainer::FindWhatCanGoBad() {
  const auto position = [&](std::string_view name) {
    return static_cast<size_t>(std::ranges::find(state_names_, name) - state_names_.begin());
  };
  std::set<std::string> spared;
  if (std::max(position(kLossScaleName), position(kGoodStepsName)) < state_names_.size()) {
    dynamic_scale_ = {position(kLossScaleName), position(kGoodStepsName)};
    const Run run = DescribeRun(model_);
    for (const size_t index : TrainedParameters(run)) {
      const Parameter& weight = run.parameters[index];
      spared.insert(weight.name);
      for (const auto& [slot, tensor] : weight.slots) spared.insert(SlotName(weight, slot));
    }
  }
  for (size_t i = 0; i < state_names_.size(); ++i) {
    if (!spared.contains(state_names_[i])) exposed_.push_back(i);
  }
}

std::vector<Tensor> Trainer::RunFront(const Engine& engine, std::span<const Tensor> batch) {
  std::vector<Tensor> inputs(batch.begin(), batch.end());
  inputs.insert(inputs.end(), tensors_.begin(), tensors_.end());
  return engine.session->Run(inputs);
}

bool Trainer::MayGoBad(const std::vector<Tensor>& outputs) const {
  if (dynamic_scale_) return !std::all_of(outputs.begin() + 2, outputs.end(), IsFinite);
  // No product of a rate and two gradients below this overflows.
  constexpr int kSafeExponent = 40;
  return std::abs(outputs[1].Item()) > std::ldexp(1, kSafeExponent) ||
         std::ranges::any_of(outputs.begin() + 2, outputs.end(),
                             [](const Tensor& output) { return !IsBelow(output, kSafeExponent); });
}

Trainer::StepResult Trainer::RunChecked(const Engine& engine, std::span<const Tensor> batch,
                                        std::vector<Tensor>& outputs) {
  const auto not_taken = [](const std::string& message) {
    return StepResult{NAN, NAN, Invalid(message, " That step was not taken.")};
  };
  const std::span<const Tensor> data = batch.first(data_inputs_.size());
  auto ran = Attempt([&] { return RunFront(engine, batch); });
  if (!ran.ok()) {
    const auto message = check_messages_.empty() ? std::nullopt : FailedCheck(model_, data, lowering_);
    if (!message) Refuse(ran.status());
    return not_taken(*message);
  }
  outputs = *std::move(ran);
  for (size_t i = 0; i < check_messages_.size(); ++i) {
    if (outputs[2 + i].Item() == 0) return not_taken(check_messages_[i]);
  }
  StepResult result{outputs[0].Item(), outputs[1].Item()};
  if (!model_.graph.outputs.empty()) first_batch_.Observe(data, result.loss);
  if (!dynamic_scale_ && !std::isfinite(result.loss)) result.refusal = Invalid("the loss is ", result.loss, kNotTaken);
  return result;
}

Trainer::StepResult Trainer::Conclude(const Engine& engine, const std::vector<Tensor>& outputs, StepResult result) {
  // Only a run that is about to diverge pays for a copy of its state.
  if (MayGoBad(outputs)) return UpdateWithCare(engine, outputs, result);
  Update(engine, outputs);
  skipped_in_a_row_ = 0;
  return result;
}

Trainer::StepResult Trainer::Step(std::span<const Tensor> batch) {
  std::vector<Tensor> outputs;
  const StepResult result = RunChecked(engine_, batch, outputs);
  return result.refusal.ok() ? Conclude(engine_, outputs, result) : result;
}

Trainer::Accumulator Trainer::NewAccumulator() const {
  LowerOptions options = lowering_;
  options.obeys_checks = options.in_parts = true;
  TrainingStep step = LowerStep(model_, options);
  if (!step.loss) Refuse(Invalid("a run without a graph takes the gradients of a whole update. Add them up first."));
  Accumulator made;
  Values also = step.gradients;
  for (const Value sum : also) made.sums.push_back(step.builder->InfoOf(sum));
  // Whatever of the model's state follows the batch itself, and not the gradients.
  std::set<std::string> trained;
  const Run run = DescribeRun(model_);
  for (const size_t index : TrainedParameters(run)) trained.insert(run.parameters[index].name);
  for (size_t i = 0; i < step.state.size(); ++i) {
    const TrainingStep::State& state = step.state[i];
    if (trained.contains(state.name) ||
        std::ranges::count(model_.graph.initializers, state.name, &NamedTensor::name) == 0)
      continue;
    made.statistics.push_back(i);
    also.push_back(state.next);
  }
  made.engine = EngineFor(step, also);
  return made;
}

Trainer::StepResult Trainer::StepInParts(const std::vector<std::vector<Tensor>>& batches,
                                         const std::vector<double>& shares) {
  if (!accumulator_) accumulator_ = NewAccumulator();
  const auto& [engine, sum_types, statistics] = *accumulator_;
  std::vector<Tensor> sums;
  for (const ValueInfo& sum : sum_types)
    sums.push_back(Tensor::Filled(sum.type.dtype, sum.type.shape.value_or(Shape{}), 0));
  std::vector<Tensor> before;
  for (const size_t index : statistics) before.push_back(tensors_[index].Owned());
  const auto set_statistics = [&](std::span<const Tensor> values) {
    for (size_t i = 0; i < statistics.size(); ++i) values[i].CopyTo(buffers_[statistics[i]].data());
  };
  absl::Cleanup restore = [&] { set_statistics(before); };

  double loss = 0;
  std::vector<Tensor> outputs;
  StepResult result{};
  for (size_t part = 0; part < batches.size(); ++part) {
    if (part > 0) {
      const std::span<const Tensor> carried = std::span(outputs).subspan(2 + check_messages_.size());
      // The session frees its outputs when it runs again.
      std::ranges::transform(carried.first(sums.size()), sums.begin(), [](const Tensor& sum) { return sum.Owned(); });
      set_statistics(carried.subspan(sums.size()));
    }
    std::vector<Tensor> inputs = batches[part];
    inputs.push_back(Tensor::Scalar(DType::kInt64, static_cast<double>(part)));
    inputs.push_back(Tensor::Scalar(DType::kFloat32, shares[part]));
    inputs.insert(inputs.end(), sums.begin(), sums.end());
    if (result = RunChecked(engine, inputs, outputs); !result.refusal.ok()) return result;
    result.loss = loss += shares[part] * result.loss;
  }
  result = Conclude(engine, outputs, result);
  if (result.refusal.ok() || result.undone > 0) std::move(restore).Cancel();
  return result;
}

Trainer::StepResult Trainer::UpdateWithCare(const Engine& engine, const std::vector<Tensor>& outputs,
                                            StepResult result) {
  if (skipped_in_a_row_ == 0) {
    before_.clear();
    for (const size_t i : exposed_) before_.push_back(tensors_[i].Owned());
  }
  Update(engine, outputs);
  for (size_t k = 0; k < exposed_.size(); ++k) {
    if (IsFinite(tensors_[exposed_[k]]) || !IsFinite(before_[k])) continue;
    StepResult undone =
        Undo(Invalid("the update would put NaN or infinity into '", state_names_[exposed_[k]], "'", kNotTaken));
    undone.loss = result.loss;
    return undone;
  }
  if (!dynamic_scale_ || tensors_[dynamic_scale_->good_steps].Item() != 0) {
    before_.clear();
    skipped_in_a_row_ = 0;
    return result;
  }
  const double scale = tensors_[dynamic_scale_->scale].Item();
  if (skipped_in_a_row_ + 1 >= kMostSkippedInARow || scale < kLeastLossScale) return UndoSkippedSteps();
  ++skipped_in_a_row_;
  scale_may_be_too_large_ = std::isfinite(result.loss) && scale >= kHarmlessLossScale;
  return result;
}

Trainer::StepResult Trainer::UndoSkippedSteps() {
  return Undo(Invalid(
      "the gradients are not finite, and lowering the loss scale does not help. The steps that were skipped in a row "
      "are undone. Check the data for NaN and infinity, or lower the learning rate."));
}

Trainer::StepResult Trainer::Undo(absl::Status refusal) {
  for (size_t k = 0; k < exposed_.size(); ++k) before_[k].CopyTo(buffers_[exposed_[k]].data());
  before_.clear();
  return {NAN, NAN, std::move(refusal), std::exchange(skipped_in_a_row_, 0)};
}

std::optional<std::string> Trainer::Divergence() {
  if (first_batch_.batch().empty()) return std::nullopt;
  // With other weights, the batch may take a branch that the graph lacks.
  const auto outputs = Attempt([&] { return RunFront(engine_, first_batch_.batch()); });
  return outputs.ok() ? first_batch_.Divergence(outputs->at(0).Item()) : std::nullopt;
}

void Trainer::Update(const Engine& engine, const std::vector<Tensor>& outputs) {
  for (const auto& [state, output] : engine.split.copies) {
    if (outputs[output].shape() != tensors_[state].shape() || outputs[output].dtype() != tensors_[state].dtype()) {
      Refuse(Invalid("update_binding assigns ", ShapeText(outputs[output].shape()), " to '", state_names_[state],
                     "', which is ", ShapeText(tensors_[state].shape())));
    }
  }
  std::vector<void*> memory;
  for (const auto& [is_state, index, count] : engine.split.update_inputs) {
    if (!is_state && outputs[index].count() != count)
      Refuse(Invalid("a value of the graph does not have the shape that the file declares"));
    memory.push_back(is_state ? buffers_[index].data() : const_cast<char*>(outputs[index].Contiguous().view().data()));
  }
  engine.kernel->Run(memory);
  for (const auto& [state, output] : engine.split.copies) outputs[output].CopyTo(buffers_[state].data());
}

void Trainer::Restore(const Model& model) {
  const auto initializers = InitializersOf(model);
  for (size_t i = 0; i < state_names_.size(); ++i) initializers.at(state_names_[i])->CopyTo(buffers_[i].data());
  skipped_in_a_row_ = 0;
}

}  // namespace onnx_resume
