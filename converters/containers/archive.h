// Zip and tar archives in memory. Nothing is ever extracted to disk.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <map>
#include <string>

#include "optimizers/support/bytes.h"

namespace onnx_resume {

// Files by their path in the archive.
using Members = std::map<std::string, Bytes>;

bool LooksLikeZip(std::string_view bytes);
bool LooksLikeTar(std::string_view bytes);

// Verifies the checksums of the wanted members. One that is not compressed is a view of `bytes`.
absl::StatusOr<Members> ReadZip(const Bytes& bytes, absl::FunctionRef<bool(std::string_view name)> wanted);
absl::StatusOr<Members> ReadTar(const Bytes& bytes);

}  // namespace onnx_resume
