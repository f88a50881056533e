// Between DLPack and our tensors.
#pragma once

#include "base/tensor.h"
#include "plugin/include/onnx_resume.h"

namespace onnx_resume {

Tensor Borrow(const DLTensor* tensor);
std::vector<NamedTensor> Borrow(const OnnxResumeTensor* tensors, size_t count);

Ints StridesOf(const DLTensor& tensor);
DLDataType DlpackType(DType dtype);

// A view of a row-major tensor, which must outlive it.
DLTensor Lend(const Tensor& tensor, Ints& strides);

// Into any strides, and into a wider float.
void CopyInto(const Tensor& source, const DLTensor& destination);
// Refuses if CopyInto would.
void RequireFits(const Tensor& source, const DLTensor& destination);

}  // namespace onnx_resume
