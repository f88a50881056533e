#pragma once

#include "onnx_ext/model.h"
#include "optimizers/source.h"

namespace onnx_resume {

// What the source's loop multiplied the loss of each batch of an update by. Each batch has the `inputs`, in order.
std::vector<double> SharesOf(const Source& source, const std::vector<ValueInfo>& inputs,
                             const std::vector<std::vector<Tensor>>& batches);

}  // namespace onnx_resume
