// Limits on input, well above real files. docs/safety.md lists them.
#pragma once

#include <cstdint>

#include "base/refusal.h"

namespace onnx_resume::limits {

inline constexpr size_t kTensorRank = 32;
inline constexpr int64_t kTensorElements = int64_t{1} << 48;
inline constexpr int kJsonDepth = 200;
inline constexpr size_t kJsonValues = 4'000'000;
inline constexpr size_t kJsonBytes = 100'000'000;
// Of a config's object, which keeps its order and so takes quadratic time to fill.
inline constexpr size_t kJsonKeys = 10'000;
// Members of an archive, entries of an HDF5 file or a bundle, and tensors that a JSON object lists.
inline constexpr size_t kEntries = 200'000;
inline constexpr size_t kZipDirectoryBytes = size_t{24} << 20;
inline constexpr int kHdf5Depth = 64;
// A longer pickle may have one for every four bytes, up to the second limit.
inline constexpr size_t kPickleObjects = 1'200'000;
inline constexpr size_t kMostPickleObjects = 20'000'000;
// A sharded checkpoint's metadata has some 25 objects for each piece of each tensor.
inline constexpr size_t kShardMetadataObjects = 16'000'000;
inline constexpr size_t kGraphEntries = 2'000'000;
// Of steps and updates. A double holds every integer up to it.
inline constexpr int64_t kCount = int64_t{1} << 53;
// Each is written out in the graph.
inline constexpr int64_t kMuonIterations = 100;

// What the content of a file may grow to, by decompression or by naming the same bytes again.
class Expansion {
 public:
  explicit Expansion(uint64_t file_size) : left_(0x1p30 + 100 * static_cast<double>(file_size)) {}

  void Take(double bytes) {
    if ((left_ -= bytes) >= 0) return;
    Refuse(Invalid(
        "its content would grow past the limit of 1 GiB plus 100 times the file's size. If it is not damaged, save it "
        "without compression, and with each tensor in full."));
  }

 private:
  double left_;
};

}  // namespace onnx_resume::limits
