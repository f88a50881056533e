#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "base/checksum.h"
#include "base/refusal.h"

namespace onnx_resume {

using ChunkSink = absl::FunctionRef<void(std::string_view)>;
using ChunkSource = absl::FunctionRef<void(ChunkSink)>;

// A shared, read-only range of a file or of memory. A file is mapped, so nothing is read until it is looked at.
class Bytes {
 public:
  Bytes() = default;
  explicit Bytes(std::string owned);

  static Bytes MapFile(const std::filesystem::path& path);
  // New memory that suits vector instructions, which `fill` writes.
  static Bytes Filled(size_t size, absl::FunctionRef<void(char*)> fill);
  // The caller keeps the memory alive.
  static Bytes Borrow(std::string_view memory);
  // Holds the chunks in a temporary file without a name, so that they take no memory.
  static Bytes Spill(ChunkSource produce);

  // It verifies no checksum.
  std::string_view view() const { return view_; }
  size_t size() const { return view_.size(); }
  // Whether it is borrowed memory, or a file that another program could write to.
  bool may_change() const;

  // Fails if the range does not lie inside this one.
  Bytes Slice(uint64_t offset, uint64_t length) const;

  // The same range, which must have this checksum. Streaming it computes that on the way, so it is read only once.
  Bytes Expecting(uint64_t expected, RunningChecksum checksum, absl::Status mismatch) const;
  // Verifies the checksum of the range that this one is a slice of, if it has one. The answer is kept.
  // Also refuses a file that has been written to since it was mapped.
  void Verify() const;

  // Streams the range, and then verifies it. Memory does not grow with the size.
  void ForEachChunk(ChunkSink sink) const;
  // Lets go of the pages of a file in a part of view() that has been read.
  void Release(std::string_view part) const;
  // The same for all of it, and without waiting for more.
  void ReleaseNow() const;

 private:
  static constexpr size_t kChunkBytes = size_t{2} << 20;

  class Mapping;
  struct Expectation;

  static Bytes Map(int descriptor, size_t size);
  void RequireUnchanged() const;

  std::shared_ptr<const void> owner_;
  Mapping* mapping_ = nullptr;  // The owner, if that is a file.
  std::shared_ptr<Expectation> expectation_;
  std::string_view view_;
};

}  // namespace onnx_resume
