#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace onnx_resume {

// False, with errno set, if it fails.
bool WriteFully(int descriptor, std::string_view bytes);

// Where a write to the path goes. That file need not exist.
std::filesystem::path FollowLinks(std::filesystem::path path);

// Cuts the file at `offset`, adds the bytes there, and syncs it.
void WriteFrom(const std::filesystem::path& path, uint64_t offset, std::string_view bytes);

// While it lives, no other writer of ours replaces or removes files in the folder of `file`.
class FolderLock {
 public:
  explicit FolderLock(const std::filesystem::path& file);
  FolderLock(const FolderLock&) = delete;
  ~FolderLock();

  const std::filesystem::path& folder() const { return folder_; }
  // Makes the renames so far durable.
  void Sync() const;

 private:
  std::filesystem::path folder_;
  int descriptor_;
};

// A file that is written aside, then synced and renamed. Until Commit the destination is untouched.
class OutputFile {
 public:
  // It goes through a symbolic link, keeps the permissions, and refuses a file that is write-protected.
  // Also removes what killed writers have left in the folder.
  static OutputFile Create(const std::filesystem::path& path);
  // Another file in this one's folder and with its permissions, which gets its name from Rename.
  OutputFile Companion() const;
  static void WriteWhole(const std::filesystem::path& path, std::string_view content);

  OutputFile(OutputFile&& other) noexcept;
  OutputFile& operator=(OutputFile&&) = delete;
  ~OutputFile();

  void Write(std::string_view bytes);
  unsigned permissions() const;
  uint64_t size() const { return size_; }
  const std::filesystem::path& destination() const { return destination_; }

  void Commit();
  // Files that belong together are all synced, and only then renamed, under one lock.
  void Sync();
  void Rename(const FolderLock& lock, const std::filesystem::path& name);

 private:
  OutputFile(std::filesystem::path destination, std::filesystem::path aside, int descriptor);
  static OutputFile Open(const std::filesystem::path& destination);
  void WriteThrough(std::string_view bytes);

  std::filesystem::path destination_;
  std::filesystem::path aside_;
  int descriptor_;
  std::string buffer_;
  uint64_t size_ = 0;
  uint64_t unstarted_ = 0;  // Bytes that the disk has not been asked to take yet.
};

}  // namespace onnx_resume
