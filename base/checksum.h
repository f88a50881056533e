#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace onnx_resume {

// Takes the next part of some bytes, and returns the checksum of all parts so far.
using RunningChecksum = std::function<uint64_t(std::string_view)>;

// XXH3, 64 bits.
RunningChecksum Xxh3();

}  // namespace onnx_resume
