// Tensors that are made from others as they are read, so that they take no memory.
#pragma once

#include "base/tensor.h"

namespace onnx_resume {

// The elements of the parts, one after the other. Refuses unless they have one type and fill the shape.
Tensor Joined(const Shape& shape, std::vector<Tensor> parts);

// from + (to - from) * share, in the type and shape of `from`. Both have as many elements.
Tensor Blended(const Tensor& from, const Tensor& to, double share);

}  // namespace onnx_resume
