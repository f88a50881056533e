// From a Run to a checkpoint for a PyTorch loop, for transformers' Trainer or for Lightning.
#pragma once

#include <filesystem>

#include "onnx_ext/model.h"
#include "optimizers/run.h"

namespace onnx_resume::torch {

// What the user says that their loop will do.
struct Loop {
  bool clips = false;
  std::optional<int64_t> steps_per_epoch = {};
};

// `target` is "torch", "trainer" or "lightning". Writes it only if such a loop continues the run from it, and returns
// what it holds.
Strings Import(const Run& run, std::string_view target, const std::filesystem::path& path, Loop loop);

}  // namespace onnx_resume::torch
