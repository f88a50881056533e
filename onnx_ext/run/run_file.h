// Run files on disk, and the Run that one describes.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>

#include "onnx_ext/model.h"
#include "optimizers/run.h"

namespace onnx_resume {

// Checks what ONNX's checker does not: the concatenated graph, and the bindings.
absl::Status ValidateTraining(const Model& model);

// The initializers whose bytes do not have the manifest's checksum. None for a file without a manifest.
absl::StatusOr<Strings> StaleTensors(const Model& model);

// Reads a model and verifies its checksums and, if it has training_info, that too.
absl::StatusOr<Model> LoadVerified(const std::filesystem::path& path);

// The same, but a large tensor is verified only as it is read, so that a copy passes over it once.
absl::StatusOr<Model> LoadLazily(const std::filesystem::path& path);

absl::Status VerifyChecksums(const Model& model);

// With fresh checksums, if it has a manifest.
absl::StatusOr<Model> Sealed(Model model);

// Seals the model and writes it.
absl::Status SaveRun(const Model& model, const std::filesystem::path& path);

// From the manifest, with the graph's numbers wherever they differ; or from the standard operators of a foreign file.
absl::StatusOr<Run> DescribeRun(const Model& model);

}  // namespace onnx_resume
