#include "optimizers/support/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "optimizers/support/status.h"

namespace onnx_resume {
namespace {

absl::Status CannotWrite(const std::filesystem::path& path) {
  return absl::ErrnoToStatus(errno, absl::StrCat("cannot write ", path.string()));
}

// A rename is durable only once its folder is synced. Some file systems cannot sync a folder.
void SyncFolderOf(const std::filesystem::path& file) {
  const int folder = open(file.has_parent_path() ? file.parent_path().c_str() : ".", O_RDONLY | O_CLOEXEC);
  if (folder < 0) return;
  fsync(folder);
  close(folder);
}

}  // namespace

OutputFile::OutputFile(std::filesystem::path destination, std::filesystem::path aside, int descriptor)
    : destination_(std::move(destination)), aside_(std::move(aside)), descriptor_(descriptor) {}

OutputFile::OutputFile(OutputFile&& other) noexcept
    : destination_(std::move(other.destination_)),
      aside_(std::move(other.aside_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      size_(other.size_) {}

OutputFile::~OutputFile() {
  if (descriptor_ < 0) return;
  close(descriptor_);
  unlink(aside_.c_str());
}

absl::StatusOr<OutputFile> OutputFile::Create(const std::filesystem::path& destination) {
  std::error_code ignored;
  const auto existing = std::filesystem::status(destination, ignored);
  if (!destination.has_filename() || (exists(existing) && !is_regular_file(existing))) {
    return Invalid("cannot write ", destination.string(), ": it is not a regular file. Give the path of a file.");
  }
  std::filesystem::path aside = destination;
  aside.replace_filename(absl::StrCat(".", destination.filename().string(), ".", getpid(), ".partial"));
  const int descriptor = open(aside.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0666);
  if (descriptor < 0) return CannotWrite(destination);
  return OutputFile(destination, aside, descriptor);
}

absl::Status OutputFile::Write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return CannotWrite(destination_);
    bytes.remove_prefix(written);
    size_ += written;
  }
  return absl::OkStatus();
}

absl::Status OutputFile::CommitAs(const std::filesystem::path& destination) {
  if (fsync(descriptor_) != 0 || rename(aside_.c_str(), destination.c_str()) != 0) return CannotWrite(destination);
  close(std::exchange(descriptor_, -1));
  SyncFolderOf(destination);
  return absl::OkStatus();
}

}  // namespace onnx_resume
