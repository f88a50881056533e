// Zip and tar archives. A member's name never becomes the name of a file.
#pragma once

#include <absl/functional/function_ref.h>

#include <map>
#include <string>

#include "base/bytes.h"

namespace onnx_resume {

// Files by their path in the archive.
using Members = std::map<std::string, Bytes>;

bool LooksLikeZip(std::string_view bytes);
bool LooksLikeTar(std::string_view bytes);

enum class MemberUse : uint8_t {
  kNot,
  kVerified,
  kLazily,  // Its checksum is verified when its tensors are read.
};

// A member that is not compressed is a view of `bytes`.
Members ReadZip(const Bytes& bytes, absl::FunctionRef<MemberUse(std::string_view name, uint64_t size)> take);

// As zip computes it.
RunningChecksum Crc32();
Members ReadTar(const Bytes& bytes);

}  // namespace onnx_resume
