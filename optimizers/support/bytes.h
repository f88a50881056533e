#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace onnx_resume {

using ChunkSink = absl::FunctionRef<absl::Status(std::string_view)>;

// A shared, read-only range of a file or of memory. A file is mapped, so nothing is read until it is looked at.
class Bytes {
 public:
  Bytes() = default;
  explicit Bytes(std::string owned);

  static absl::StatusOr<Bytes> MapFile(const std::filesystem::path& path);
  // The caller keeps the memory alive.
  static Bytes Borrow(std::string_view memory);

  std::string_view view() const { return view_; }
  size_t size() const { return view_.size(); }
  bool is_borrowed() const { return !owner_; }

  // Fails if the range does not lie inside this one.
  absl::StatusOr<Bytes> Slice(uint64_t offset, uint64_t length) const;

  // Streams the range. Pages of a file are let go afterwards, so memory does not grow with the size.
  absl::Status ForEachChunk(ChunkSink sink) const;

 private:
  std::shared_ptr<const void> owner_;
  std::string_view view_;
  bool mapped_ = false;
};

}  // namespace onnx_resume
