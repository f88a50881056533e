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

// Elements in memory or, if `data` is null, one number repeated.
struct ArrayOperand {
  const float* data = nullptr;
  float scalar = 0;
};

// `result` may be the memory of an operand.
void ApplyElementwise(Op op, float* result, int64_t count, ArrayOperand a, ArrayOperand b, ArrayOperand c);
double SumElements(const float* data, int64_t count);

void SumAxes(const float* data, const Shape& shape, const Ints& axes, float* result);
void ExpandTo(const float* data, const Shape& shape, const Shape& result_shape, float* result);
void TransposeTo(const float* data, const Shape& shape, const Ints& permutation, float* result);
void MultiplyMatrices(const float* a, const Shape& a_shape, const float* b, int64_t columns, float* result,
                      ThreadPool& pool);

}  // namespace onnx_resume
