#include "base/platform/output_file.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <random>
#include <tuple>

#include "base/checksum.h"
#include "base/platform/system.h"
#include "base/refusal.h"

namespace onnx_resume {
namespace {

namespace fs = std::filesystem;

constexpr size_t kBufferBytes = size_t{256} << 10;
constexpr uint64_t kWritebackBytes = uint64_t{16} << 20;
constexpr std::string_view kAsideSuffix = ".onnx-resume.partial";

absl::Status CannotWrite(const fs::path& path) {
  return absl::ErrnoToStatus(errno, absl::StrCat("cannot write ", path.string()));
}

std::string Tag(std::string_view text) { return absl::StrCat(".", absl::Hex(Xxh3()(text) >> 32, absl::kZeroPad8)); }

std::string HostTag() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return Tag(name.data());
}

// A writer holds a lock on its file, which ends with its process. Another host's lock may not show here, so that
// host's files are removed only if they were meant for the same destination.
void RemoveAbandoned(const fs::path& folder, const std::string& destination_tag) {
  const std::string own_ending = absl::StrCat(HostTag(), kAsideSuffix);
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (!name.ends_with(own_ending) && !(name.starts_with(destination_tag) && name.ends_with(kAsideSuffix))) continue;
    const int descriptor = open(entry.path().c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (descriptor < 0) continue;
    if (flock(descriptor, LOCK_EX | LOCK_NB) == 0 || (errno != EWOULDBLOCK && name.starts_with(destination_tag)))
      unlink(entry.path().c_str());
    close(descriptor);
  }
}

// Only root can give a file away, and some file systems have no owners.
void TakePermissions(int descriptor, const struct stat& facts) {
  if (fchown(descriptor, facts.st_uid, facts.st_gid) != 0) std::ignore = fchown(descriptor, -1, facts.st_gid);
  fchmod(descriptor, facts.st_mode & 0777);
}

// The disk then works while we do, and the final sync has little left.
void StartWriteback([[maybe_unused]] int descriptor) {
#ifdef ONNX_RESUME_LINUX
  sync_file_range(descriptor, 0, 0, SYNC_FILE_RANGE_WRITE);
#endif
}

}  // namespace

bool WriteFully(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(written);
  }
  return true;
}

fs::path FollowLinks(fs::path path) {
  constexpr int kMostLinks = 40;
  std::error_code ignored;
  for (int links = 0; fs::is_symlink(path, ignored); ++links) {
    if (links == kMostLinks) Refuse(Invalid("cannot write ", path.string(), ": its links form a circle."));
    path = path.parent_path() / fs::read_symlink(path);
  }
  return path;
}

void WriteFrom(const fs::path& path, uint64_t offset, std::string_view bytes) {
  const int descriptor = open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  if (descriptor < 0) Refuse(CannotWrite(path));
  const absl::Cleanup closer = [&] { close(descriptor); };
  const auto cut = [&] { return ftruncate(descriptor, static_cast<off_t>(offset)) == 0; };
  if (cut() && WriteFully(descriptor, bytes) && fsync(descriptor) == 0) return;
  const absl::Status failure = CannotWrite(path);
  cut();
  Refuse(failure);
}

// Some file systems can neither lock nor sync a folder.
FolderLock::FolderLock(const fs::path& file)
    : folder_(file.has_parent_path() ? file.parent_path() : "."),
      descriptor_(open(folder_.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECTORY)) {
  // The lock is held for moments. A longer one is someone else's, as under `flock DIR command`.
  for (int tries = 0; tries < 2000 && flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; ++tries)
    usleep(1000);
}

FolderLock::~FolderLock() {
  if (descriptor_ < 0) return;
  flock(descriptor_, LOCK_UN);  // A forked child would keep it past the close.
  close(descriptor_);
}

void FolderLock::Sync() const {
  if (descriptor_ < 0 || fsync(descriptor_) == 0 || errno == EINVAL || errno == ENOTSUP) return;
  Refuse(CannotWrite(folder_));
}

OutputFile::OutputFile(fs::path destination, fs::path aside, int descriptor)
    : destination_(std::move(destination)), aside_(std::move(aside)), descriptor_(descriptor) {}

OutputFile::OutputFile(OutputFile&& other) noexcept
    : destination_(std::move(other.destination_)),
      aside_(std::move(other.aside_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      buffer_(std::move(other.buffer_)),
      size_(other.size_) {}

OutputFile::~OutputFile() {
  if (descriptor_ < 0) return;
  unlink(aside_.c_str());
  close(descriptor_);
}

OutputFile OutputFile::Create(const fs::path& path) {
  const fs::path destination = FollowLinks(path);
  struct stat facts{};
  const bool exists = stat(path.c_str(), &facts) == 0;
  if (!destination.has_filename() || (exists && !S_ISREG(facts.st_mode)))
    Refuse(Invalid("cannot write ", path.string(), ": it is not a regular file. Give the path of a file."));
  // A rename would replace it all the same.
  if (exists && ((facts.st_mode & 0222) == 0 || (access(path.c_str(), W_OK) != 0 && errno == EACCES)))
    Refuse(Invalid("cannot write ", path.string(), ": it is write-protected. Choose another name, or use chmod."));
  OutputFile file = Open(destination);
  if (exists) TakePermissions(file.descriptor_, facts);
  return file;
}

OutputFile OutputFile::Companion() const {
  OutputFile file = Open(destination_);
  if (struct stat facts{}; fstat(descriptor_, &facts) == 0) TakePermissions(file.descriptor_, facts);
  return file;
}

unsigned OutputFile::permissions() const {
  struct stat facts{};
  if (fstat(descriptor_, &facts) != 0) Refuse(CannotWrite(destination_));
  return facts.st_mode & 0777;
}

OutputFile OutputFile::Open(const fs::path& destination) {
  const FolderLock lock(destination);
  const std::string tag = Tag(destination.filename().string());
  RemoveAbandoned(lock.folder(), tag);
  const fs::path aside = lock.folder() / absl::StrCat(tag, ".", std::random_device()(), HostTag(), kAsideSuffix);
  const int descriptor = open(aside.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) Refuse(CannotWrite(destination));
  flock(descriptor, LOCK_EX | LOCK_NB);
  return OutputFile(destination, aside, descriptor);
}

void OutputFile::WriteWhole(const fs::path& path, std::string_view content) {
  OutputFile file = Create(path);
  file.Write(content);
  file.Commit();
}

void OutputFile::WriteThrough(std::string_view bytes) {
  if (!WriteFully(descriptor_, bytes)) Refuse(CannotWrite(destination_));
  if ((unstarted_ += bytes.size()) >= kWritebackBytes) {
    unstarted_ = 0;
    StartWriteback(descriptor_);
  }
}

void OutputFile::Write(std::string_view bytes) {
  size_ += bytes.size();
  if (buffer_.size() + bytes.size() > kBufferBytes) {
    WriteThrough(buffer_);
    buffer_.clear();
  }
  if (bytes.size() > kBufferBytes) return WriteThrough(bytes);
  buffer_ += bytes;
}

void OutputFile::Sync() {
  WriteThrough(std::exchange(buffer_, ""));
  if (fsync(descriptor_) != 0) Refuse(CannotWrite(destination_));
}

void OutputFile::Rename(const FolderLock& lock, const fs::path& name) {
  if (rename(aside_.c_str(), (aside_.parent_path() / name).c_str()) != 0) Refuse(CannotWrite(destination_));
  close(std::exchange(descriptor_, -1));
  // A link may have led to another folder.
  fs::equivalent(lock.folder(), aside_.parent_path()) ? lock.Sync() : FolderLock(destination_).Sync();
}

void OutputFile::Commit() {
  Sync();
  Rename(FolderLock(destination_), destination_.filename());
}

}  // namespace onnx_resume
