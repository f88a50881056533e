#pragma once

#include <sys/stat.h>

#include <atomic>
#include <filesystem>
#include <string_view>

namespace onnx_resume::platform {

// Notices when another program writes over a mapped file. If it cuts the file short, the lost pages read as zeros,
// where they would end the process with SIGBUS.
class FileWatch {
 public:
  FileWatch(const std::filesystem::path& path, const struct stat& facts, std::string_view mapped);
  FileWatch(const FileWatch&) = delete;
  ~FileWatch();

  // Call it before reading. Another library, such as Python's faulthandler, may have taken the signal over since.
  static void KeepHandler();
  // Call it after reading.
  void RequireUnchanged() const;
  // For the signal's handler. False if the address is not in this file.
  bool FillWithZeros(const char* address);

 private:
  std::filesystem::path path_;
  struct stat facts_;
  std::string_view mapped_;
  std::atomic<bool> has_lost_pages_ = false;
};

}  // namespace onnx_resume::platform
