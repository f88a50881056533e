// onnx-resume for C++20: headers alone, over the C interface in onnx_resume.h, whose comments hold here too.
// Nothing throws. Whatever can fail returns a Status or a Result.
//
//   Host   lists your weights and optimizers once, and then saves, restores and proves them
//   Run    a stopped run: its description, its tensors, and the ways to go on with it
//
// With Eigen on the include path, a Tensor is also an Eigen::Map.
#pragma once

#include "onnx_resume/host.hpp"
#include "onnx_resume/run.hpp"
