// The Eigen primitives from which a kernel is made. Bool elements are the floats 0 and 1.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <memory>

#include "optimizers/algebra.h"

namespace onnx_resume {

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // Runs task(0) to task(count - 1) in any order, on the calling thread too, and waits.
  void ParallelFor(int64_t count, absl::FunctionRef<void(int64_t)> task);

 private:
  struct Workers;
  std::unique_ptr<Workers> workers_;
};

// For the operations that a StripMachine lacks. `result` may be the memory of an operand, and absent ones are null.
void ApplyElementwise(Op op, float* result, int64_t count, const float* a, const float* b);
double SumElements(const float* data, int64_t count);

void SumAxes(const float* data, const Shape& shape, const Ints& axes, float* result);
void ExpandTo(const float* data, const Shape& shape, const Shape& result_shape, float* result);
void TransposeTo(const float* data, const Shape& shape, const Ints& permutation, float* result);
void MultiplyMatrices(const float* a, const Shape& a_shape, const float* b, int64_t columns, float* result,
                      ThreadPool& pool);

}  // namespace onnx_resume
