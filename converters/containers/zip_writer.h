// Writes a zip64 archive of uncompressed members in one pass. libzip would need an output that can seek.
#pragma once

#include <string>

#include "base/platform/output_file.h"
#include "base/tensor.h"

namespace onnx_resume {

class ZipWriter {
 public:
  explicit ZipWriter(OutputFile& file) : file_(file) {}

  // The content begins at a multiple of 64 bytes, so that a reader can map it.
  void Add(const std::string& name, uint64_t size, ChunkSource produce);
  void Add(const std::string& name, std::string_view content) {
    return Add(name, content.size(), [&](ChunkSink sink) { return sink(content); });
  }
  // The caller then commits the file.
  void Finish();

 private:
  OutputFile& file_;
  std::string directory_;
  uint64_t members_ = 0;
};

}  // namespace onnx_resume
