#pragma once

#include "plugin/trainer/executor.h"

namespace onnx_resume {

// Takes one step on the device and the same on the CPU, and refuses if they differ: a provider may round to 16 bits, or
// have a bug. The state is left as it was. False if the batch is not one that can be trained on.
bool ProveDevice(Executor& device, Executor& cpu, std::span<const Tensor> batch);

}  // namespace onnx_resume
