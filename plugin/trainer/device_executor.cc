#include <algorithm>
#include <cmath>

#include "base/refusal.h"
#include "onnx_ext/graph/ops.h"
#include "onnx_ext/lower/step_model.h"
#include "optimizers/kernel/buffer.h"
#include "plugin/trainer/executor.h"

namespace onnx_resume {
namespace {

class DeviceExecutor final : public Executor {
 public:
  DeviceExecutor(const Model& model, TrainingStep& step, ExecutorOptions options)
      : model_(model), options_(std::move(options)), dynamic_scale_(DynamicScaleOf(step)) {
    std::vector<Tensor> saved;
    for (const TrainingStep::State& state : step.state) {
      saved.push_back(state.saved);
      is_watched_.push_back(MustStayFinite(state));
    }
    whole_ = SessionFor(step, {});
    Restore(saved);
  }

  Reading Compute(std::span<const Tensor> batch, std::optional<Part> part) override {
    std::vector<Held> inputs;
    for (const Tensor& array : batch) inputs.push_back(whole_->Lend(array));
    std::vector<Held> state = state_;
    if (part) AddPart(*part, inputs, state);
    inputs.insert(inputs.end(), state.begin(), state.end());
    inputs.insert(inputs.end(), fixed_.begin(), fixed_.end());
    outputs_.clear();
    outputs_ = (part ? parts_ : whole_)->RunHeld(inputs);
    report_ = whole_->Download(outputs_[0]).ToDoubles();
    const auto checks = report_.begin() + kFirstCheck;
    const auto failed = std::find(checks, report_.end(), 0);
    return {report_[kLoss], has_rate_ ? report_[kRate] : NAN,
            failed == report_.end() ? std::nullopt : std::optional<size_t>(failed - checks)};
  }

  Outcome Apply(bool follows_skipped) override {
    if (!follows_skipped) before_ = state_;
    std::copy_n(outputs_.begin() + 1, state_.size(), state_.begin());
    outputs_.clear();
    on_host_.clear();
    for (size_t i = 0; !std::isfinite(report_[kWitness]) && i < state_.size(); ++i) {
      if (is_watched_[i] && !IsFinite(whole_->Download(state_[i]))) return {.spoiled = i};
    }
    if (dynamic_scale_ && report_[kIsTaken] < 1) return {.skipped_to = report_[kScale]};
    before_.clear();
    return {};
  }

  void Undo() override {
    state_ = std::exchange(before_, {});
    on_host_.clear();
  }

  std::span<const Tensor> State() override {
    std::vector<Tensor> tensors;
    for (size_t i = 0; on_host_.empty() && i < state_.size(); ++i) tensors.push_back(whole_->Download(state_[i]));
    if (on_host_.empty()) on_host_ = std::move(tensors);
    return on_host_;
  }

  void Restore(std::span<const Tensor> state) override {
    std::vector<Tensor> copies;
    std::vector<Held> held;
    for (const Tensor& tensor : state) held.push_back(whole_->Upload(copies.emplace_back(tensor.Owned().InMemory())));
    on_host_ = std::move(copies);
    state_ = std::move(held);
  }

  Placement placement() const override { return whole_->placement(); }

 private:
  using Held = Session::Held;
  // All that the host reads of a step comes in one vector.
  enum Entry : uint8_t { kLoss, kRate, kWitness, kScale, kIsTaken, kFirstCheck };

  Value ReportOf(const TrainingStep& step) {
    const Value zero = step.builder->Constant(0, DType::kFloat32);
    Values entries(kFirstCheck, zero);
    entries[kLoss] = step.loss;
    if ((has_rate_ = static_cast<bool>(step.rate))) entries[kRate] = step.rate;
    for (size_t i = 0; i < step.state.size(); ++i) {
      if (is_watched_[i]) entries[kWitness] = entries[kWitness] + Witness(step.state[i].next);
    }
    if (dynamic_scale_) {
      const TrainingStep::State& scale = step.state[dynamic_scale_->scale];
      entries[kScale] = scale.next;
      // The count of good steps also starts anew when the scale grows, or is as large as it can be.
      const Value is_good = Greater(step.state[dynamic_scale_->good_steps].next, 0);
      Value gradients = zero;
      for (const Value gradient : step.gradients) gradients = gradients + Witness(gradient - gradient);
      entries[kIsTaken] = Where(Or(is_good, Equal(gradients, 0)), 1, 0);
    }
    for (const auto& [check, holds] : step.checks) entries.push_back(holds);
    for (Value& entry : entries) entry = Reshape(ToFloat(entry), {1});
    return Concat(entries, 0);
  }

  // Its outputs are the report, the next state, and `also`.
  std::unique_ptr<Session> SessionFor(TrainingStep& step, const Values& also) {
    Values inputs = step.data;
    NamedValues outputs = {{"report", ReportOf(step)}};
    for (const TrainingStep::State& state : step.state) {
      inputs.push_back(state.now);
      outputs.emplace_back("next", state.next);
    }
    for (const Value value : also) outputs.emplace_back("sum", value);
    const std::vector<Tensor> fixed = MoveFixedToInputs(step, inputs);
    Model lowered = ModelOf(step, inputs, outputs);
    step.builder.reset();
    std::unique_ptr<Session> session = SessionOn(options_.provider, std::move(lowered), options_.threads);
    for (size_t i = fixed_.size(); i < fixed.size(); ++i) fixed_.push_back(session->Upload(fixed[i]));
    return session;
  }

  void AddPart(const Part& part, std::vector<Held>& inputs, std::vector<Held>& state) {
    if (!parts_) {
      auto [step, statistics, first_sums] = LowerInParts(model_, options_.lowering);
      statistics_ = std::move(statistics);
      for (const Tensor& zeros : first_sums) first_sums_.push_back(whole_->Upload(zeros));
      parts_ = SessionFor(step, step.gradients);
    }
    inputs.push_back(whole_->Lend(Tensor::Scalar(DType::kInt64, static_cast<double>(part.number))));
    inputs.push_back(whole_->Lend(Tensor::Scalar(DType::kFloat32, part.share)));
    const std::vector<Held>& sums = part.number == 0 ? first_sums_ : outputs_;
    inputs.insert(inputs.end(), sums.end() - std::ssize(first_sums_), sums.end());
    for (size_t i = 0; part.number > 0 && i < statistics_.size(); ++i)
      state[statistics_[i]] = outputs_[1 + statistics_[i]];
  }

  const Model& model_;
  ExecutorOptions options_;
  std::optional<DynamicScale> dynamic_scale_;
  std::vector<bool> is_watched_;
  bool has_rate_ = false;
  std::unique_ptr<Session> whole_;
  std::unique_ptr<Session> parts_;
  std::vector<size_t> statistics_;
  std::vector<Held> first_sums_;
  std::vector<Held> fixed_;
  std::vector<Held> state_;
  std::vector<Held> before_;
  std::vector<Held> outputs_;
  std::vector<double> report_;
  std::vector<Tensor> on_host_;  // The state, unless it has changed since it was last copied.
};

}  // namespace

std::unique_ptr<Executor> NewDeviceExecutor(const Model& model, TrainingStep& step, const ExecutorOptions& options) {
  return std::make_unique<DeviceExecutor>(model, step, options);
}

}  // namespace onnx_resume
