#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace onnx_resume {

// A file that is written aside, then synced and renamed. Until Commit the destination is untouched.
class OutputFile {
 public:
  static absl::StatusOr<OutputFile> Create(const std::filesystem::path& destination);

  OutputFile(OutputFile&& other) noexcept;
  OutputFile& operator=(OutputFile&&) = delete;
  ~OutputFile();

  absl::Status Write(std::string_view bytes);
  uint64_t size() const { return size_; }

  absl::Status Commit() { return CommitAs(destination_); }
  // For a file that is named after its content. The destination must be in the same folder.
  absl::Status CommitAs(const std::filesystem::path& destination);

 private:
  OutputFile(std::filesystem::path destination, std::filesystem::path aside, int descriptor);

  std::filesystem::path destination_;
  std::filesystem::path aside_;
  int descriptor_;
  uint64_t size_ = 0;
};

}  // namespace onnx_resume
