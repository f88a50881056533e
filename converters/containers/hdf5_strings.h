#pragma once

#include <hdf5.h>

#include <map>
#include <string>
#include <vector>

#include "base/bytes.h"

namespace onnx_resume {

// Reads strings of variable length from a file's global heaps. The library trusts their sizes: one flipped bit makes it
// loop for ever, or allocate gigabytes.
class Hdf5Strings {
 public:
  explicit Hdf5Strings(const Bytes& file) : file_(file), allowance_(4 * file.size()) {}

  std::vector<std::string> Read(hid_t attribute, size_t count);

 private:
  using Heap = std::map<uint32_t, std::string_view>;
  const Heap& HeapAt(uint64_t address);

  Bytes file_;
  uint64_t allowance_;  // A damaged file may name the same text again and again.
  std::map<uint64_t, Heap> heaps_;
};

}  // namespace onnx_resume
