#pragma once

#include <cstdlib>
#include <memory>

#include "base/tensor.h"

namespace onnx_resume {

// A copy of a tensor that a kernel may write to, in memory that suits vector instructions.
class Buffer {
 public:
  explicit Buffer(const Tensor& tensor);

  void* data() const { return memory_.get(); }
  // A view, which shows later writes.
  const Tensor& tensor() const { return view_; }

 private:
  std::unique_ptr<char, decltype(&std::free)> memory_;
  Tensor view_;
};

// Whether no element of a row-major tensor is NaN, infinite, or as large as 2^`exponent`.
bool IsBelow(const Tensor& tensor, int exponent);
inline constexpr int kFiniteExponent = 1024;
inline bool IsFinite(const Tensor& tensor) { return IsBelow(tensor, kFiniteExponent); }

}  // namespace onnx_resume
