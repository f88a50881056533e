#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <vector>

#include "onnx_ext/lower/split_step.h"
#include "optimizers/kernel/buffer.h"
#include "plugin/trainer/session.h"

namespace onnx_resume {

// Executes a run's training step: loss and gradients on ONNX Runtime, then the update in place with the Eigen kernel.
class Trainer {
 public:
  struct Options {
    bool dropout = true;
    int threads = 1;
    bool takes_gradients = false;  // Allows a run without a forward graph, whose loss is then 0.
  };
  struct StepResult {
    double loss;                // Before the update.
    double rate;                // NaN if the graph does not show it.
    absl::Status refusal = {};  // Why the step was not taken.
  };

  // The model must have passed ValidateTraining.
  static std::unique_ptr<Trainer> Create(Model model, const Options& options);

  // The model's inputs, then the targets.
  const std::vector<ValueInfo>& data_inputs() const { return data_inputs_; }
  size_t model_input_count() const { return model_input_count_; }

  // A check that fails leaves the state as it was. So does a loss or an update that is not finite, unless a dynamic
  // loss scale is there to skip the step.
  StepResult Step(std::span<const Tensor> batch);

  // The model with the present state. Its tensors are views of the trainer's, so write it before the next step.
  const Model& model() const { return model_; }
  // Takes the state of a model with the same graphs.
  void Restore(const Model& model);

 private:
  Trainer() = default;
  Tensor Own(const Tensor& tensor) { return buffers_.emplace_back(tensor).tensor(); }
  bool MayOverflow(const std::vector<Tensor>& outputs) const;
  void Update(const std::vector<Tensor>& outputs);

  Model model_;
  SplitStep split_;
  std::unique_ptr<Session> session_;
  std::unique_ptr<Kernel> kernel_;
  std::vector<ValueInfo> data_inputs_;
  size_t model_input_count_ = 0;
  bool skips_bad_steps_ = false;
  bool dropout_ = true;
  Strings check_messages_;
  Strings state_names_;
  // The state, then the constants.
  std::vector<Buffer> buffers_;
  std::vector<Tensor> tensors_;
};

}  // namespace onnx_resume
