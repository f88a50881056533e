#include "plugin/trainer/trainer.h"

#include <algorithm>
#include <cmath>

#include "base/refusal.h"
#include "optimizers/run.h"
#include "plugin/trainer/failed_check.h"

namespace onnx_resume {

std::unique_ptr<Trainer> Trainer::Create(Model model, const Options& options) {
  TrainingStep step = LowerStep(model, {.dropout = options.dropout});
  if (!step.loss && options.takes_gradients) step.loss = step.builder->Constant(0, DType::kFloat32);
  if (!step.loss) {
    Refuse(Invalid(
        "the run has no forward graph, so there is no loss to train on. Export it with --model-config; or `lower` it "
        "and feed the gradients from your own model."));
  }
  std::unique_ptr<Trainer> trainer(new Trainer);
  for (const Value input : step.data) trainer->data_inputs_.push_back(step.builder->InfoOf(input));
  trainer->model_input_count_ = step.model_input_count;
  trainer->dropout_ = options.dropout;
  for (const auto& [check, holds] : step.checks) trainer->check_messages_.push_back(check.message);
  trainer->split_ = Split(step);
  step.builder.reset();
  trainer->session_ = Session::Create(std::exchange(trainer->split_.front, {}), options.threads);
  trainer->kernel_ = std::make_unique<Kernel>(*trainer->split_.update, trainer->split_.assignments, options.threads);

  const auto initializers = InitializersOf(model);
  for (const TrainingStep::State& state : step.state) {
    trainer->state_names_.push_back(state.name);
    trainer->skips_bad_steps_ |= state.name == kGoodStepsName;
    *initializers.at(state.name) = trainer->tensors_.emplace_back(trainer->Own(state.saved));
  }
  for (const Tensor& constant : trainer->split_.constants) trainer->tensors_.push_back(trainer->Own(constant));
  trainer->model_ = std::move(model);
  return trainer;
}

bool Trainer::MayOverflow(const std::vector<Tensor>& outputs) const {
  // No product of a rate and two gradients below this overflows.
  constexpr int kSafeExponent = 40;
  return std::abs(outputs[1].Item()) > std::ldexp(1, kSafeExponent) ||
         std::ranges::any_of(outputs.begin() + 2, outputs.end(),
                             [](const Tensor& output) { return !IsBelow(output, kSafeExponent); });
}

Trainer::StepResult Trainer::Step(std::span<const Tensor> batch) {
  constexpr const char* kRemedy =
      ", so that step was not taken. Check the data for NaN and infinity, or lower the rate.";
  std::vector<Tensor> inputs(batch.begin(), batch.end());
  inputs.insert(inputs.end(), tensors_.begin(), tensors_.end());
  const auto not_taken = [](const std::string& message) {
    return StepResult{NAN, NAN, Unsupported(message, " That step was not taken.")};
  };
  const auto ran = Attempt([&] { return session_->Run(inputs); });
  if (!ran.ok()) {
    const auto message = check_messages_.empty() ? std::nullopt : FailedCheck(model_, batch, dropout_);
    if (!message) Refuse(ran.status());
    return not_taken(*message);
  }
  const std::vector<Tensor>& outputs = *ran;
  for (size_t i = 0; i < check_messages_.size(); ++i) {
    if (outputs[2 + i].Item() == 0) return not_taken(check_messages_[i]);
  }
  StepResult result{outputs[0].Item(), outputs[1].Item()};
  if (!skips_bad_steps_ && !std::isfinite(result.loss)) {
    result.refusal = Invalid("the loss is ", result.loss, kRemedy);
    return result;
  }
  // Only a run that is about to diverge pays for a copy of its state.
  std::vector<Tensor> before(!skips_bad_steps_ && MayOverflow(outputs) ? state_names_.size() : 0);
  for (size_t i = 0; i < before.size(); ++i) before[i] = tensors_[i].Owned();
  Update(outputs);
  for (size_t i = 0; i < before.size() && result.refusal.ok(); ++i) {
    if (!IsFinite(tensors_[i]) && IsFinite(before[i]))
      result.refusal = Invalid("the update would put NaN or infinity into '", state_names_[i], "'", kRemedy);
  }
  for (size_t i = 0; i < before.size() && !result.refusal.ok(); ++i) before[i].CopyTo(buffers_[i].data());
  return result;
}

void Trainer::Update(const std::vector<Tensor>& outputs) {
  for (const auto& [state, output] : split_.copies) {
    if (outputs[output].shape() != tensors_[state].shape() || outputs[output].dtype() != tensors_[state].dtype()) {
      Refuse(Invalid("update_binding assigns ", ShapeText(outputs[output].shape()), " to '", state_names_[state],
                     "', which is ", ShapeText(tensors_[state].shape())));
    }
  }
  std::vector<void*> memory;
  for (const auto& [is_state, index, count] : split_.update_inputs) {
    if (!is_state && outputs[index].count() != count)
      Refuse(Invalid("a value of the graph does not have the shape that the file declares"));
    memory.push_back(is_state ? buffers_[index].data() : const_cast<char*>(outputs[index].Contiguous().view().data()));
  }
  kernel_->Run(memory);
  for (const auto& [state, output] : split_.copies) outputs[output].CopyTo(buffers_[state].data());
}

void Trainer::Restore(const Model& model) {
  const auto initializers = InitializersOf(model);
  for (size_t i = 0; i < state_names_.size(); ++i) initializers.at(state_names_[i])->CopyTo(buffers_[i].data());
}

}  // namespace onnx_resume
