#pragma once

#include "base/tensor.h"

namespace onnx_resume {

// Streams in row-major order the elements of `width` bytes that lie in `bytes` at these strides. It works in blocks
// that suit the cache, and in bounded memory however large the tensor is.
void GatherStrided(const Bytes& bytes, size_t width, const Shape& shape, const Ints& strides, ChunkSink sink);

}  // namespace onnx_resume
