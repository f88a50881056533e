#pragma once

#include <array>
#include <span>

#include "optimizers/kernel/strip_machine.h"

namespace onnx_resume {

// Elementwise operations and sums over one shape, which the inputs are broadcast to.
struct LoopFormula {
  // Values are numbered: first the inputs, and then the operations. An absent operand is -1.
  struct Operation {
    Op op;
    std::array<int, 3> operands = {-1, -1, -1};
  };
  struct Result {
    int value;
    int64_t summed_axes = 0;  // One bit for each.
    bool keeps_axes = true;
    bool is_mean = false;
  };

  int input_count = 0;
  std::vector<Operation> operations = {};
  std::vector<Result> results = {};

  Ints Encoded() const;
  static LoopFormula Decoded(const Ints& numbers);
};

struct LoopInput {
  const void* data;  // Null for one that only has a shape to broadcast to.
  bool is_bool;
  Shape shape;
};

using ParallelFor = absl::FunctionRef<void(int64_t count, absl::FunctionRef<void(int64_t)> task)>;

// Each tensor passes through memory once. The results are the same, bit for bit, at any number of threads.
void RunBroadcastLoop(const LoopFormula& formula, std::span<const LoopInput> inputs,
                      absl::FunctionRef<float*(size_t result, const Shape&)> allocate, ParallelFor parallel_for);

}  // namespace onnx_resume
