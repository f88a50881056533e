#pragma once

#include <array>
#include <map>
#include <vector>

#include "base/tensor.h"

namespace onnx_resume {

// An HDF5 file with a dataset at each path. Integers become int64, and bfloat16 becomes float32.
// The library lays out only the structure. The tensors are streamed into the gaps, so they are never in memory.
class Hdf5Image {
 public:
  explicit Hdf5Image(const std::vector<NamedTensor>& datasets);

  uint64_t size() const { return structure_.size; }
  void ForEachChunk(ChunkSink sink) const;

  // A file that is zero wherever it has no page.
  struct Structure {
    static constexpr uint64_t kPage = 1024;

    std::string Read(uint64_t offset, uint64_t length) const;
    void Write(uint64_t offset, std::string_view bytes);

    std::map<uint64_t, std::array<char, kPage>> pages;
    uint64_t size = 0;
  };

 private:
  Structure structure_;
  std::map<uint64_t, Tensor> tensors_;  // By offset.
};

}  // namespace onnx_resume
