// Pickles as data. The opcodes are only read: no object is built and nothing is imported or called.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "optimizers/support/bytes.h"

namespace onnx_resume {

// From protocol 2 on.
bool LooksLikePickle(std::string_view bytes);

// Every byte string in the pickle, in order. Protocol 2 has none, and writes them as Latin-1 text; that is undone.
absl::StatusOr<std::vector<Bytes>> ByteStringsOfPickle(const Bytes& bytes);

}  // namespace onnx_resume
