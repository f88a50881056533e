// Run files on disk, and the Run that one describes.
#pragma once

#include <filesystem>

#include "onnx_ext/model.h"
#include "optimizers/run.h"

namespace onnx_resume {

// Checks what ONNX's checker does not: the concatenated graph, and the bindings.
void ValidateTraining(const Model& model);

// Reads a model and verifies its checksums and, if it has training_info, that too.
Model LoadVerified(const std::filesystem::path& path);

// The same, but a large tensor is verified only as it is read, so that a copy passes over it once.
Model LoadLazily(const std::filesystem::path& path);

// Seals the model and writes it. Returns the names of the files, for a message.
std::string SaveRun(const Model& model, const std::filesystem::path& path, std::function<void()> confirm = {});

// From the manifest, with the graph's numbers wherever they differ; or from the standard operators of a foreign file.
Run DescribeRun(const Model& model);

// Of a model that has been loaded from `path`, and must be a run.
Run DescribeFile(const std::filesystem::path& path, const Model& model);

// Whoever builds an update from `run`, the description of `model`, must first call this.
void RequireRulesSayAll(const Model& model, const Run& run);

}  // namespace onnx_resume
