#include "plugin/trainer/update_proof.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "base/bands.h"
#include "base/refusal.h"
#include "onnx_ext/graph/ops.h"
#include "onnx_ext/run/build_model.h"
#include "onnx_ext/run/state.h"
#include "optimizers/future_steps.h"
#include "optimizers/kernel/buffer.h"
#include "optimizers/update.h"
#include "plugin/trainer/dataset.h"
#include "plugin/trainer/trainer.h"

namespace onnx_resume {
namespace {

Tensor Corner(Tensor tensor, const Shape& shape) {
  Ints rotation = AxisRange(0, std::ssize(shape));
  if (!shape.empty()) std::ranges::rotate(rotation, rotation.begin() + 1);
  for (const int64_t extent : shape) tensor = tensor.Rows(0, extent).Transposed(rotation);
  return tensor.Owned().InMemory();
}

// A weight stays whole if its size chooses the rule's slots.
void Shrink(const Optimizer& optimizer, const Group& group, Parameter& weight) {
  Shape shape = weight.value.shape();
  // Unequal extents tell the axes apart.
  for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = std::min<int64_t>(shape[axis], 5 - axis % 3);
  std::vector<SlotSpec> slots = SlotsOf(optimizer, group, shape);
  if (!std::ranges::all_of(
          slots, [&](const SlotSpec& slot) { return weight.slots.contains(slot.name) && IsStatic(slot.shape); }))
    slots = SlotsOf(optimizer, group, shape = weight.value.shape());
  weight.value = Corner(weight.value, shape);
  for (const SlotSpec& slot : slots) {
    Tensor& tensor = weight.slots.at(slot.name);
    tensor = Corner(tensor, IsStatic(slot.shape) ? slot.shape : tensor.shape());
  }
}

struct Trial {
  std::string label;
  int64_t ahead;
  std::optional<double> weight_size;  // Otherwise the real weights.
  // For each update. Otherwise a mixture, in which the tiny ones show where epsilon goes.
  std::vector<std::optional<double>> gradient_sizes;
};

std::vector<Trial> TrialsFor(const Run& run) {
  std::vector<Trial> trials = {{"in the next 12 updates", 0, {}, std::vector<std::optional<double>>(12)},
                               {"with large weights", 0, 100, {{}, {}}}};
  // Adam ignores the scale of a gradient, so clipping shows only beside one that is not clipped.
  for (const double size : {1e-2, 1.0, 1e2}) trials.push_back({"after a large gradient", 0, 1e-3, {1e4, size}});
  std::set<int64_t> steps;
  for (const Optimizer& optimizer : run.optimizers) steps.merge(FutureSteps(run, optimizer, /*growth=*/2));
  // Small weights show a small rate, and large ones their decay.
  for (const int64_t ahead : steps) {
    for (const double size : {1e-3, 10.0})
      trials.push_back({absl::StrCat("at step ", run.step + ahead), ahead, size, {std::nullopt}});
  }
  return trials;
}

class UpdateProver {
 public:
  UpdateProver(Run run, HostUpdate update) : run_(std::move(run)), update_(update) {
    // The host gets the gradients as they are without it.
    run_.loss_scale.reset();
    for (Optimizer& optimizer : run_.optimizers) {
      for (const Group& group : optimizer.groups) {
        for (const size_t index : group.parameters) Shrink(optimizer, group, run_.parameters[index]);
      }
      for (const Spec& step : optimizer.steps) {
        if (step.kind == "accumulate") batches_ = std::max(batches_, std::min(step.Integer("batches"), kMostBatches));
      }
    }
    for (size_t i = 0; Parameter& weight : run_.parameters) {
      if (!std::ranges::binary_search(trained_, i++)) weight = {weight.name, Tensor::Scalar(DType::kFloat32, 0)};
    }
    Network network(run_.parameters);
    model_ = BuildRunModel(run_, network);
    trainer_ = Trainer::Create(model_, {.takes_gradients = true});
  }

  std::string Prove() {
    const std::vector<Trial> trials = TrialsFor(run_);
    for (const Trial& trial : trials) Try(trial);
    return absl::StrCat("The update is the host's own in ", trials.size(), " trials on small tensors, up to step ",
                        run_.step + trials.back().ahead, ".");
  }

 private:
  static constexpr int64_t kMostBatches = 1024;

  Tensor MadeUp(const Tensor& like, std::optional<double> size) {
    std::vector<double> values(like.count());
    for (size_t i = 0; double& value : values) value = normal_(random_) * size.value_or(std::pow(1e-3, i++ % 3));
    return Tensor::FromDoubles(DType::kFloat32, like.shape(), values).Cast(like.dtype()).InMemory();
  }

  bool IsKnown(int64_t ahead) const {
    return std::ranges::all_of(run_.optimizers, [&](const Optimizer& optimizer) {
      return std::ranges::all_of(optimizer.groups, [&](const Group& group) {
        return ScheduleCountAhead(run_, optimizer, group, ahead) < group.rate.known_before.value_or(INT64_MAX);
      });
    });
  }

  // The weights, and then the rest of the state.
  std::vector<NamedTensor> StartOf(const Trial& trial) {
    Run moved = run_;
    moved.step += trial.ahead;
    for (Optimizer& optimizer : moved.optimizers) optimizer.count += trial.ahead;
    std::vector<NamedTensor> start;
    for (const size_t index : trained_) {
      const Parameter& weight = run_.parameters[index];
      start.push_back({weight.name, trial.weight_size ? MadeUp(weight.value, trial.weight_size) : weight.value});
    }
    std::ranges::copy(OptimizerState(moved), std::back_inserter(start));
    return start;
  }

  void Try(const Trial& trial) {
    const std::vector<NamedTensor> start = StartOf(trial);
    trainer_->Restore(WithState(model_, start));
    std::deque<Buffer> memory;
    std::vector<NamedTensor> theirs;
    for (const auto& [name, tensor] : start) theirs.push_back({name, memory.emplace_back(tensor).tensor()});
    int64_t taken = 0;
    for (; taken < std::ssize(trial.gradient_sizes) * batches_ && IsKnown(trial.ahead + taken); ++taken) {
      std::vector<NamedTensor> gradients;
      for (size_t i = 0; i < trained_.size(); ++i)
        gradients.push_back(
            {"gradient/" + start[i].name, MadeUp(start[i].tensor, trial.gradient_sizes[taken / batches_])});
      // The counters are ours to move.
      const auto ours = InitializersOf(trainer_->model());
      for (size_t i = 0; i < start.size(); ++i) {
        if (IsCounter(start[i].name)) ours.at(start[i].name)->CopyTo(memory[i].data());
      }
      At(trial.label, [&] { OrRefuse(trainer_->Step(InOrder(gradients, trainer_->data_inputs(), 0)).refusal); });
      std::deque<Buffer> scratch;
      std::vector<NamedTensor> given = theirs;
      for (const auto& [name, tensor] : gradients) given.push_back({name, scratch.emplace_back(tensor).tensor()});
      update_(run_.step + trial.ahead + taken, given);
    }
    const auto ours = InitializersOf(trainer_->model());
    for (size_t i = 0; i < start.size(); ++i) {
      if (!IsCounter(start[i].name)) Compare(trial, taken, start[i], *ours.at(start[i].name), theirs[i].tensor);
    }
  }

  bool IsCounter(const std::string& name) const {
    return name == kStepName || std::ranges::count(run_.optimizers, name, CountName) > 0;
  }

  void Compare(const Trial& trial, int64_t steps, const NamedTensor& start, const Tensor& ours, const Tensor& theirs) {
    const Gap gap = GapBetween(ours, theirs);
    const double moved = GapBetween(start.tensor, ours).largest;
    // Where a schedule ends at 0, what is left of it is rounding.
    double& usual = usual_change_[start.name];
    if (trial.weight_size == 1e-3 && trial.gradient_sizes.size() == 1) usual = std::max(usual, moved);
    const DType dtype = ours.dtype();
    const double rounding = dtype == DType::kBFloat16 ? 2e-2 : dtype == DType::kFloat16 ? 2e-3 : 4e-7;
    // A tensor of integers may be rounded from floats.
    const double allowed = !IsFloat(dtype) ? (ours.count() > 1 ? 1 : 0)
                                           : 1e-3 * moved + 1e-5 * usual + rounding * gap.scale * std::sqrt(steps);
    if (gap.largest <= allowed && MagnitudeOf(theirs).not_finite == 0) return;
    Refuse(Unsupported(absl::StrFormat(
        "the host's update is not the one that it has described: the change of %s differs by %.3g%% %s. Check the "
        "optimizer and its settings, the schedule, the weight decay and the clipping; or register the host's own "
        "formula.",
        start.name, std::isfinite(gap.largest) ? 100 * gap.largest / std::max(moved, gap.largest) : 100, trial.label)));
  }

  Run run_;
  HostUpdate update_;
  std::vector<size_t> trained_ = TrainedParameters(run_);
  int64_t batches_ = 1;  // For one update.
  Model model_;
  std::unique_ptr<Trainer> trainer_;
  std::mt19937_64 random_;
  std::normal_distribution<double> normal_;
  std::map<std::string, double> usual_change_;
};

}  // namespace

std::string ProveUpdate(Run run, HostUpdate update) { return UpdateProver(std::move(run), update).Prove(); }

}  // namespace onnx_resume
