// Trees of arrays as Flax writes them in msgpack.
#pragma once

#include <optional>

#include "base/tensor.h"

namespace onnx_resume {

// A number is a scalar. Text, None and an empty dict have no value.
struct TreeLeaf {
  std::string path;  // The keys, with slashes between them.
  std::optional<Tensor> value;
};

bool LooksLikeMsgpack(std::string_view bytes);

// Arrays are views of `bytes`.
std::vector<TreeLeaf> ReadMsgpack(const Bytes& bytes);

}  // namespace onnx_resume
