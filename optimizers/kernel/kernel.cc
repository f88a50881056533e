#include "optimizers/kernel/kernel.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

#include "optimizers/kernel/array_ops.h"
#include "optimizers/kernel/fused_loop.h"

namespace onnx_resume {
namespace {

using Instruction = Program::Instruction;

// The work of one task. It is fixed, so that sums are added in the same order at any number of threads.
constexpr int64_t kTaskElements = int64_t{1} << 17;

double ReadScalar(const void* memory, DType dtype) {
  if (dtype == DType::kFloat32) return *static_cast<const float*>(memory);
  return Tensor::View(dtype, {}, Bytes::Borrow({static_cast<const char*>(memory), SizeOf(dtype)})).Item();
}

}  // namespace

// First come the scalars and whatever is not elementwise, such as norms; they only read the inputs.
// Then fused loops write all the assignments.
class Kernel::Plan {
 public:
  ThreadPool& threads() { return pool_; }

  Plan(const Program& program, const std::vector<Assignment>& assignments, int threads)
      : program_(program), instructions_(program.instructions()), pool_(threads) {
    storage_.scalars.resize(instructions_.size());
    storage_.arrays.resize(instructions_.size());
    std::vector<bool> needed(instructions_.size());
    for (const Assignment& assignment : assignments)
      needed[assignment.value.id()] = needed[assignment.target.id()] = true;
    for (size_t id = instructions_.size(); id-- > 0;) {
      for (const int input : instructions_[id].inputs) needed[input] = needed[input] || needed[id];
    }
    for (int id = 0; id < std::ssize(instructions_); ++id) {
      if (needed[id]) Prepare(id);
    }
    PlanAssignments(assignments);
  }

  void Run(std::span<void* const> inputs) {
    for (const int id : inputs_) {
      const Instruction& input = instructions_[id];
      storage_.arrays[id] = static_cast<float*>(inputs[input.input_index]);
      if (input.is_scalar()) storage_.scalars[id] = ReadScalar(inputs[input.input_index], input.dtype);
    }
    for (const auto& stage : stages_) stage();
    RunLoops(final_loops_);
    for (const auto& [value, target] : scalar_stores_) {
      const Instruction& input = instructions_[target];
      Tensor::Scalar(input.dtype, storage_.scalars[value]).CopyTo(inputs[input.input_index]);
    }
  }

 private:
  void Prepare(int id) {
    const Instruction& instruction = instructions_[id];
    if (instruction.source == Instruction::Source::kInput) {
      inputs_.push_back(id);
    } else if (instruction.source == Instruction::Source::kConstant) {
      storage_.scalars[id] = instruction.constant;
    } else if (!IsElementwise(instruction.op)) {
      PrepareWholeTensor(id);
    } else if (instruction.is_scalar()) {
      stages_.emplace_back([this, id, &instruction] {
        std::array<double, 3> x{};
        std::ranges::transform(instruction.inputs, x.begin(), [&](int input) { return storage_.scalars[input]; });
        storage_.scalars[id] = EvaluateScalar(instruction.op, instruction.dtype, x[0], x[1], x[2]);
      });
    }
  }

  void PrepareWholeTensor(int id) {
    const Instruction& instruction = instructions_[id];
    if (instruction.op == Op::kReduceSum && instruction.is_scalar()) {
      stages_.emplace_back([this, id, loop = std::vector{FusedLoop::Summing(program_, instruction.inputs[0])}] {
        storage_.scalars[id] = static_cast<float>(RunLoops(loop));
      });
      return;
    }
    std::vector<int> arrays;
    arrays.reserve(instruction.inputs.size());
    for (const int input : instruction.inputs) arrays.push_back(Materialize(input));
    float* result = storage_.arrays[id] = buffers_.emplace_back(ElementCount(instruction.shape)).data();
    stages_.emplace_back([this, id, &instruction, arrays, result] {
      const float* x = storage_.arrays[arrays[0]];
      const Shape& shape = instructions_[instruction.inputs[0]].shape;
      switch (instruction.op) {
        case Op::kReduceSum: SumAxes(x, shape, instruction.ints, result); break;
        case Op::kTranspose: TransposeTo(x, shape, instruction.ints, result); break;
        case Op::kMatMul:
          MultiplyMatrices(x, shape, storage_.arrays[arrays[1]], instruction.shape[1], result, pool_);
          break;
        default: ExpandTo(x, shape, instruction.shape, result);
      }
      if (instruction.is_scalar()) storage_.scalars[id] = *result;
    });
  }

  // The index of an array that holds the whole value by the time later stages run.
  int Materialize(int id) {
    const Instruction& instruction = instructions_[id];
    if (!IsFused(instruction) && !instruction.is_scalar()) return id;
    const auto [entry, added] = materialized_.try_emplace(id, static_cast<int>(storage_.arrays.size()));
    if (added) {
      storage_.arrays.push_back(buffers_.emplace_back(ElementCount(instruction.shape)).data());
      stages_.emplace_back([this, loop = std::vector{FusedLoop(program_, {{id, entry->second}})}] { RunLoops(loop); });
    }
    return entry->second;
  }

  // An assignment shares a loop with those whose targets it reads, so that it still sees their old values.
  void PlanAssignments(const std::vector<Assignment>& assignments) {
    std::map<int, int> leader;
    const auto leader_of = [&](int target) {
      while (leader[target] != target) target = leader[target];
      return target;
    };
    std::vector<FusedLoop::Store> stores;
    for (const auto& [target, value] : assignments) {
      const bool scalar = instructions_[target.id()].is_scalar();
      (scalar ? scalar_stores_ : stores).push_back({value.id(), target.id()});
      if (!scalar) leader[target.id()] = target.id();
    }
    for (const auto& [value, target] : stores) {
      std::vector<int> reads = {value};
      for (const int id : FusedAncestors(program_, {value})) {
        reads.insert(reads.end(), instructions_[id].inputs.begin(), instructions_[id].inputs.end());
      }
      for (const int read : reads) {
        if (leader.contains(read)) leader[leader_of(read)] = leader_of(target);
      }
    }
    std::map<int, std::vector<FusedLoop::Store>> loops;
    for (const FusedLoop::Store& store : stores) loops[leader_of(store.destination)].push_back(store);
    for (const auto& [first, members] : loops) final_loops_.emplace_back(program_, members);
  }

  double RunLoops(const std::vector<FusedLoop>& loops) {
    std::vector<std::pair<const FusedLoop*, int64_t>> tasks;
    int64_t total = 0;
    for (const FusedLoop& loop : loops) {
      for (int64_t begin = 0; begin < loop.size(); begin += kTaskElements) tasks.emplace_back(&loop, begin);
      total += loop.size();
    }
    std::vector<double> sums(tasks.size());
    const auto run_task = [&](int64_t i) {
      const auto [loop, begin] = tasks[i];
      sums[i] = loop->Run(storage_, begin, std::min(loop->size(), begin + kTaskElements));
    };
    if (total > kTaskElements) {
      pool_.ParallelFor(std::ssize(tasks), run_task);
    } else {
      for (int64_t i = 0; i < std::ssize(tasks); ++i) run_task(i);
    }
    return std::accumulate(sums.begin(), sums.end(), 0.0);
  }

  const Program& program_;
  const std::vector<Instruction>& instructions_;
  ThreadPool pool_;
  Storage storage_;
  std::vector<std::vector<float>> buffers_;
  std::map<int, int> materialized_;
  std::vector<int> inputs_;
  std::vector<std::function<void()>> stages_;
  std::vector<FusedLoop> final_loops_;
  std::vector<FusedLoop::Store> scalar_stores_;
};

Kernel::Kernel(const Program& program, const std::vector<Assignment>& assignments, int threads)
    : plan_(std::make_unique<Plan>(program, assignments, threads)) {}

Kernel::~Kernel() = default;

void Kernel::Run(std::span<void* const> inputs) { plan_->Run(inputs); }

ThreadPool& Kernel::threads() { return plan_->threads(); }

}  // namespace onnx_resume
