#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <vector>

#include "onnx_ext/lower/fixed_shapes.h"
#include "plugin/trainer/executor.h"
#include "plugin/trainer/first_batch.h"

namespace onnx_resume {

// Takes a run's training steps, and decides what becomes of one that goes wrong.
class Trainer {
 public:
  struct Options {
    bool dropout = true;
    int threads = 1;
    bool takes_gradients = false;    // Allows a run without a forward graph, whose loss is then 0.
    std::set<std::string> fed = {};  // Inputs with a default that each batch gives.
    Provider provider = {};
    FixedShapes shapes = {};  // That every batch will have.
  };
  struct StepResult {
    double loss;                // Before the update.
    double rate;                // NaN if the graph does not show it.
    absl::Status refusal = {};  // Why the step was not taken.
    int64_t undone = 0;         // Skipped steps before it, which the refusal has taken back.
  };

  // The model must have passed ValidateTraining. The trainer depends on none of its files or borrowed memory.
  static std::unique_ptr<Trainer> Create(Model model, const Options& options);

  // The model's inputs, then the targets.
  const std::vector<ValueInfo>& data_inputs() const { return data_inputs_; }
  size_t model_input_count() const { return model_input_count_; }
  // Fewer than were asked for, if no more can start.
  int threads() const { return options_.threads; }
  // The provider is the one that was found.
  const Options& options() const { return options_; }
  Placement placement() const { return executor_->placement(); }

  // A check that fails leaves the state as it was. So does a loss or an update that is not finite, unless a dynamic
  // loss scale is there to skip the step. Skipping that leads nowhere is refused, and undone.
  StepResult Step(std::span<const Tensor> batch);
  // One update on the sum of the batches' gradients, each times its share. So is the loss. Statistics move with each.
  StepResult StepInParts(const std::vector<std::vector<Tensor>>& batches, const std::vector<double>& shares);

  int64_t skipped_in_a_row() const { return skipped_in_a_row_; }
  // Whether a lower loss scale could have helped the last of those.
  bool scale_may_be_too_large() const { return scale_may_be_too_large_; }
  StepResult UndoSkippedSteps();

  // A sentence, if the weights have blown up. It takes as long as a step, and changes nothing.
  std::optional<std::string> Divergence();
  bool may_have_diverged() const { return first_batch_.last_loss_was_far_off(); }

  // The model with the present state. Its tensors are views of the trainer's, so write it before the next step.
  const Model& model();
  // The same, but its state may be out of date. That spares a copy from the device.
  const Model& graphs() const { return model_; }
  // Takes the state of a model with the same graphs.
  void Restore(const Model& model);

 private:
  Trainer() = default;
  LowerOptions Lowering() const {
    return {.dropout = options_.dropout,
            .obeys_checks = true,
            .fed = options_.fed,
            .checks_integers = options_.provider.NeedsPortableStep()};
  }
  TrainingStep Lowered() const;
  void ProveOnce(std::span<const Tensor> batch);
  StepResult Compute(std::span<const Tensor> batch, std::optional<Executor::Part> part);
  StepResult Conclude(StepResult result);
  StepResult Undo(absl::Status refusal);

  Model model_;
  Options options_;
  std::unique_ptr<Executor> executor_;
  std::vector<ValueInfo> data_inputs_;
  size_t model_input_count_ = 0;
  Strings check_messages_;
  Strings state_names_;
  std::vector<Tensor*> state_in_model_;
  bool takes_nan_ = false;
  bool needs_proof_ = false;

  int64_t skipped_in_a_row_ = 0;
  bool scale_may_be_too_large_ = false;
  FirstBatch first_batch_;
};

}  // namespace onnx_resume
