#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <vector>

#include "onnx_ext/lower/split_step.h"
#include "optimizers/kernel/buffer.h"
#include "plugin/trainer/first_batch.h"
#include "plugin/trainer/session.h"

namespace onnx_resume {

// Executes a run's training step: loss and gradients on ONNX Runtime, then the update in place with the Eigen kernel.
class Trainer {
 public:
  struct Options {
    bool dropout = true;
    int threads = 1;
    bool takes_gradients = false;    // Allows a run without a forward graph, whose loss is then 0.
    std::set<std::string> fed = {};  // Inputs with a default that each batch gives.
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
  int threads() const { return threads_; }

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
  const Model& model() const { return model_; }
  // Takes the state of a model with the same graphs.
  void Restore(const Model& model);

 private:
  // Positions in the state.
  struct DynamicScale {
    size_t scale;
    size_t good_steps;
  };

  struct Engine {
    SplitStep split;
    std::unique_ptr<Session> session;
    std::unique_ptr<Kernel> kernel;
  };
  // After the checks, its outputs are the sums of the gradients, and then the next values of the `statistics`.
  struct Accumulator {
    Engine engine;
    std::vector<ValueInfo> sums;
    std::vector<size_t> statistics;
  };

  Trainer() = default;
  Engine EngineFor(TrainingStep& step, const Values& also) const;
  Accumulator NewAccumulator() const;
  void FindWhatCanGoBad();
  std::vector<Tensor> RunFront(const Engine& engine, std::span<const Tensor> batch);
  // Fills `outputs`, unless the result is a refusal. `batch` may have more than the data.
  StepResult RunChecked(const Engine& engine, std::span<const Tensor> batch, std::vector<Tensor>& outputs);
  StepResult Conclude(const Engine& engine, const std::vector<Tensor>& outputs, StepResult result);
  bool MayGoBad(const std::vector<Tensor>& outputs) const;
  StepResult UpdateWithCare(const Engine& engine, const std::vector<Tensor>& outputs, StepResult result);
  StepResult Undo(absl::Status refusal);
  void Update(const Engine& engine, const std::vector<Tensor>& outputs);

  Model model_;
  Engine engine_;
  std::optional<Accumulator> accumulator_;
  int threads_ = 1;
  std::vector<ValueInfo> data_inputs_;
  size_t model_input_count_ = 0;
  LowerOptions lowering_;
  Strings check_messages_;
  Strings state_names_;
  std::vector<Buffer> buffers_;
  std::vector<Tensor> tensors_;  // The state, then the constants.

  std::optional<DynamicScale> dynamic_scale_;
  std::vector<size_t> exposed_;  // The state that a bad step changes. A skipped step spares the weights and slots.
  std::vector<Tensor> before_;   // Its values before that step, or before the first of those skipped in a row.
  int64_t skipped_in_a_row_ = 0;
  bool scale_may_be_too_large_ = false;
  FirstBatch first_batch_;
};

}  // namespace onnx_resume
