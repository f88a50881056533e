// The seam between the trainer, which decides what becomes of a step, and whatever computes it and holds the state.
#pragma once

#include <memory>
#include <span>

#include "onnx_ext/lower/lower.h"
#include "plugin/trainer/session.h"

namespace onnx_resume {

class Executor {
 public:
  // Of an update that takes several batches.
  struct Part {
    int64_t number;
    double share;
  };
  struct Reading {
    double loss;
    double rate;
    std::optional<size_t> failed_check = {};
  };
  struct Outcome {
    std::optional<size_t> spoiled = {};     // State that has become NaN or infinite.
    std::optional<double> skipped_to = {};  // The new loss scale, if that has skipped the step.
  };

  virtual ~Executor() = default;

  // It changes no state. A later part goes on from the one before it.
  virtual Reading Compute(std::span<const Tensor> batch, std::optional<Part> part) = 0;
  // Takes the update that was last computed. If that is spoiled or skipped, Undo leads back to before it, or with
  // `follows_skipped` to where it led already.
  virtual Outcome Apply(bool follows_skipped) = 0;
  virtual void Undo() = 0;

  // In the order of the step's. The tensors may be views, which the next update changes.
  virtual std::span<const Tensor> State() = 0;
  virtual void Restore(std::span<const Tensor> state) = 0;

  virtual Placement placement() const { return {}; }
};

struct ExecutorOptions {
  LowerOptions lowering;
  int threads;
  Provider provider = {};
};

// Each uses up `step`, and copies its state. `model` is what it was lowered from, and must outlive the executor.

// Loss and gradients on ONNX Runtime's CPU provider, then the update in place with the Eigen kernel.
std::unique_ptr<Executor> NewKernelExecutor(const Model& model, TrainingStep& step, const ExecutorOptions& options);
// The whole step on any provider. The state stays in that provider's memory.
std::unique_ptr<Executor> NewDeviceExecutor(const Model& model, TrainingStep& step, const ExecutorOptions& options);

struct AccumulatingStep {
  TrainingStep step;
  // The positions of the state that follows the batch itself, and not the gradients.
  std::vector<size_t> statistics = {};
  std::vector<Tensor> first_sums = {};
};
AccumulatingStep LowerInParts(const Model& model, LowerOptions options);

// The positions in the state of a loss scale that skips steps.
struct DynamicScale {
  size_t scale;
  size_t good_steps;
};
std::optional<DynamicScale> DynamicScaleOf(const TrainingStep& step);

// A lowered model on a provider, which must take some of its nodes. It is made portable unless that has all operators.
std::unique_ptr<Session> SessionOn(const Provider& provider, Model lowered, int threads);
// Takes the large ones of the step's fixed tensors, which then become inputs: a model has room for only 2 GB.
std::vector<Tensor> MoveFixedToInputs(TrainingStep& step, Values& inputs);

}  // namespace onnx_resume
