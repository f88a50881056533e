#pragma once

#include <memory>
#include <span>
#include <vector>

#include "optimizers/kernel/array_ops.h"
#include "optimizers/program.h"

namespace onnx_resume {

// Runs a Program on arrays: fused, in place and on several threads.
// The result is the same, bit for bit, at any number of threads and with any vector instructions.
class Kernel {
 public:
  // After a run the input `target` holds `value`. Every formula sees the inputs as they were before the run.
  struct Assignment {
    Value target;
    Value value;
  };

  // The program must outlive the kernel.
  Kernel(const Program& program, const std::vector<Assignment>& assignments, int threads);
  ~Kernel();

  // One row-major buffer for each input of the program, in order. Targets must not overlap other inputs.
  void Run(std::span<void* const> inputs);

  ThreadPool& threads();

 private:
  class Plan;
  std::unique_ptr<Plan> plan_;
};

}  // namespace onnx_resume
