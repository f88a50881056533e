#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <ranges>

#include "base/platform/process.h"
#include "base/refusal.h"
#include "onnx_ext/lower/split_step.h"
#include "onnx_ext/run/run_file.h"
#include "optimizers/kernel/buffer.h"
#include "plugin/trainer/executor.h"
#include "plugin/trainer/session_chain.h"

namespace onnx_resume {
namespace {

bool UsesOwnKernels() {
  const char* choice = std::getenv("ONNX_RESUME_FUSION");
  return !choice || std::string_view(choice) != "0";
}

class KernelExecutor final : public Executor {
 public:
  KernelExecutor(const Model& model, TrainingStep& step, ExecutorOptions options)
      : model_(model),
        options_(std::move(options)),
        check_count_(step.checks.size()),
        dynamic_scale_(DynamicScaleOf(step)),
        whole_(EngineFor(step, {})) {
    for (const TrainingStep::State& state : step.state) {
      names_.push_back(state.name);
      state_.push_back(buffers_.emplace_back(state.saved).tensor());
    }
    FindWhatCanGoBad();
  }

  Reading Compute(std::span<const Tensor> batch, std::optional<Part> part) override {
    std::vector<Tensor> inputs(batch.begin(), batch.end());
    if (part) AddPart(*part, inputs);
    last_ = part ? &parts_->engine : &whole_;
    if (!part || part->number == 0) moved_statistics_.clear();
    std::vector<Tensor> state = state_;
    for (size_t i = 0; i < moved_statistics_.size(); ++i) state[parts_->statistics[i]] = moved_statistics_[i];
    for (const size_t index : last_->split.front_state) inputs.push_back(std::move(state[index]));
    inputs.insert(inputs.end(), last_->split.constants.begin(), last_->split.constants.end());
    outputs_ = last_->session->Run(inputs);
    Reading reading{outputs_[0].Item(), outputs_[1].Item()};
    for (size_t i = check_count_; i-- > 0;) {
      if (outputs_[2 + i].Item() == 0) reading.failed_check = i;
    }
    return reading;
  }

  Outcome Apply(bool follows_skipped) override {
    // Only a run that is about to diverge pays for a copy of its state.
    const bool takes_care = MayGoBad();
    if (!takes_care || !follows_skipped) before_.clear();
    for (size_t k = 0; takes_care && !follows_skipped && k < exposed_.size(); ++k)
      before_.push_back(state_[exposed_[k]].Owned());
    Update();
    if (!takes_care) return {};
    for (size_t k = 0; k < exposed_.size(); ++k) {
      if (!IsFinite(state_[exposed_[k]]) && IsFinite(before_[k])) return {.spoiled = exposed_[k]};
    }
    if (dynamic_scale_ && state_[dynamic_scale_->good_steps].Item() == 0)
      return {.skipped_to = state_[dynamic_scale_->scale].Item()};
    before_.clear();
    return {};
  }

  void Undo() override {
    for (size_t k = 0; k < before_.size(); ++k) before_[k].CopyTo(buffers_[exposed_[k]].data());
    before_.clear();
  }

  std::span<const Tensor> State() override { return state_; }

  void Restore(std::span<const Tensor> state) override {
    for (size_t i = 0; i < state.size(); ++i) state[i].CopyTo(buffers_[i].data());
  }

 private:
  struct Engine {
    SplitStep split;
    std::unique_ptr<SessionChain> session = {};
    std::unique_ptr<Kernel> kernel = {};
  };
  // After the checks, its outputs are the sums of the gradients, and then the next values of the `statistics`.
  struct Accumulator {
    Engine engine;
    std::vector<Tensor> first_sums;
    std::vector<size_t> statistics;
  };

  Engine EngineFor(TrainingStep& step, const Values& also) const {
    Engine engine{Split(step, also, UsesOwnKernels(), SessionChain::MostSegments(options_.threads))};
    step.builder.reset();
    for (Tensor& constant : engine.split.constants) constant = constant.InMemory();
    engine.session = std::make_unique<SessionChain>(std::exchange(engine.split.front, {}), options_.threads);
    engine.kernel = std::make_unique<Kernel>(*engine.split.update, engine.split.assignments,
                                             platform::UsableThreads(options_.threads));
    return engine;
  }

  void AddPart(const Part& part, std::vector<Tensor>& inputs) {
    if (!parts_) {
      auto [step, statistics, first_sums] = LowerInParts(model_, options_.lowering);
      Values also = step.gradients;
      for (const size_t index : statistics) also.push_back(step.state[index].next);
      parts_ = std::make_unique<Accumulator>(EngineFor(step, also), std::move(first_sums), std::move(statistics));
    }
    inputs.push_back(Tensor::Scalar(DType::kInt64, static_cast<double>(part.number)));
    inputs.push_back(Tensor::Scalar(DType::kFloat32, part.share));
    if (part.number == 0)
      return static_cast<void>(inputs.insert(inputs.end(), parts_->first_sums.begin(), parts_->first_sums.end()));
    // The session frees its outputs when it runs again.
    auto carried = outputs_.begin() + static_cast<int64_t>(2 + check_count_);
    for (size_t i = 0; i < parts_->first_sums.size(); ++i) inputs.push_back(carried++->Owned());
    moved_statistics_.resize(parts_->statistics.size());
    for (Tensor& statistic : moved_statistics_) statistic = carried++->Owned();
  }

  void FindWhatCanGoBad() {
    std::set<std::string> spared;
    if (dynamic_scale_) {
      const Run run = DescribeRun(model_);
      for (const size_t index : TrainedParameters(run)) {
        const Parameter& weight = run.parameters[index];
        spared.insert(weight.name);
        for (const auto& [slot, tensor] : weight.slots) spared.insert(SlotName(weight, slot));
      }
    }
    for (size_t i = 0; i < names_.size(); ++i) {
      if (!spared.contains(names_[i])) exposed_.push_back(i);
    }
  }

  bool OutputsAreBelow(int exponent) const {
    constexpr int64_t kTask = 1 << 18;
    std::vector<Tensor> parts;
    int64_t total = 0;
    for (const Tensor& output : outputs_ | std::views::drop(2)) {
      const int64_t count = IsFloat(output.dtype()) ? output.count() : 0;
      for (int64_t begin = 0; begin < count; begin += kTask)
        parts.push_back(count <= kTask ? output : output.Flat().Rows(begin, std::min(count, begin + kTask)));
      total += count;
    }
    if (total <= kTask) return std::ranges::all_of(parts, [&](const Tensor& part) { return IsBelow(part, exponent); });
    std::atomic<bool> holds = true;
    last_->kernel->threads().ParallelFor(std::ssize(parts), [&](int64_t i) {
      if (!IsBelow(parts[i], exponent)) holds = false;
    });
    return holds;
  }

  bool MayGoBad() const {
    if (dynamic_scale_) return !OutputsAreBelow(kFiniteExponent);
    // No product of a rate and two gradients below this overflows.
    constexpr int kSafeExponent = 40;
    return std::abs(outputs_[1].Item()) > std::ldexp(1, kSafeExponent) || !OutputsAreBelow(kSafeExponent);
  }

  void Update() {
    const SplitStep& split = last_->split;
    for (const auto& [state, output] : split.copies) {
      if (outputs_[output].shape() != state_[state].shape() || outputs_[output].dtype() != state_[state].dtype()) {
        Refuse(Invalid("update_binding assigns ", ShapeText(outputs_[output].shape()), " to '", names_[state],
                       "', which is ", ShapeText(state_[state].shape())));
      }
    }
    std::vector<void*> memory;
    for (const auto& [is_state, index, count] : split.update_inputs) {
      if (!is_state && outputs_[index].count() != count)
        Refuse(Invalid("a value of the graph does not have the shape that the file declares"));
      memory.push_back(is_state ? buffers_[index].data()
                                : const_cast<char*>(outputs_[index].Contiguous().view().data()));
    }
    for (size_t i = 0; i < moved_statistics_.size(); ++i)
      moved_statistics_[i].CopyTo(buffers_[parts_->statistics[i]].data());
    last_->kernel->Run(memory);
    for (const auto& [state, output] : split.copies) outputs_[output].CopyTo(buffers_[state].data());
  }

  const Model& model_;
  ExecutorOptions options_;
  size_t check_count_;
  std::optional<DynamicScale> dynamic_scale_;
  Engine whole_;
  std::unique_ptr<Accumulator> parts_;
  Strings names_;
  std::vector<Buffer> buffers_;
  std::vector<Tensor> state_;

  const Engine* last_ = nullptr;
  std::vector<Tensor> outputs_;
  std::vector<Tensor> moved_statistics_;  // As the earlier parts have left them.
  std::vector<size_t> exposed_;  // The state that a bad step changes. A skipped step spares the weights and slots.
  std::vector<Tensor> before_;   // Its values for Undo.
};

}  // namespace

std::unique_ptr<Executor> NewKernelExecutor(const Model& model, TrainingStep& step, const ExecutorOptions& options) {
  return std::make_unique<KernelExecutor>(model, step, options);
}

}  // namespace onnx_resume
