#pragma once

#include <memory>

#include "onnx_ext/lower/lower.h"
#include "onnx_ext/lower/segments.h"
#include "optimizers/kernel/kernel.h"

namespace onnx_resume {

// A step in two halves: a model for a runtime, up to the gradients, and a program for the Eigen kernel after them.
// Both come from the file's own graph, so the trainer cannot do anything else than the file says.
// Whatever the kernel's algebra lacks simply stays in the first half.
struct SplitStep {
  // A state tensor or an output of `front`, by position.
  struct Source {
    bool is_state;
    size_t index;
    int64_t element_count;
  };

  // Its inputs are the data, some of the state and the `constants`. Its first outputs are the loss, the rate and the
  // checks.
  Segments front;
  std::vector<size_t> front_state;
  std::vector<Tensor> constants;

  std::unique_ptr<Program> update;
  std::vector<Source> update_inputs;
  std::vector<Kernel::Assignment> assignments;
  // State that is no kernel's business, such as float16 weights: its position, and the output that replaces it.
  std::vector<std::pair<size_t, size_t>> copies;
};

// The step must have a loss. The values of `also` are the outputs after the checks.
// With `own_kernels` the front needs the operators of kKernelDomain.
SplitStep Split(TrainingStep& step, const Values& also, bool own_kernels, size_t most_segments);

}  // namespace onnx_resume
