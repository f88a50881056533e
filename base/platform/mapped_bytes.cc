// The part of Bytes that maps files.
#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <mutex>
#include <optional>

#include "base/bytes.h"
#include "base/platform/file_watch.h"
#include "base/platform/output_file.h"
#include "base/platform/system.h"

namespace onnx_resume {

class Bytes::Mapping {
 public:
  Mapping(void* start, size_t size) : start_(static_cast<char*>(start)), size_(size) {}
  Mapping(const Mapping&) = delete;
  ~Mapping() {
    watch.reset();
    munmap(start_, size_);
  }

  std::optional<platform::FileWatch> watch;  // Unless no other program can reach the file.

  // Small parts wait for each other. Reading one byte may map a huge page around it, so those go whole.
  void Release(std::string_view part, bool may_wait) {
    using platform::kHugePage;
    constexpr size_t kLeastCost = size_t{64} << 10;
    const std::scoped_lock lock(mutex_);
    const auto offset = static_cast<size_t>(part.data() - start_);
    first_ = std::min(first_, offset / kHugePage * kHugePage);
    last_ = std::max(last_, std::min(size_, offset + part.size()));
    // A page is mapped with its neighbours, unless the part before has brought those.
    const bool follows = offset >= end_ && offset - end_ < kLeastCost;
    waiting_ += follows ? offset - end_ + part.size() : std::max(part.size(), kLeastCost);
    end_ = offset + part.size();
    if (waiting_ < kChunkBytes && may_wait) return;
#ifdef ONNX_RESUME_LINUX
    madvise(start_ + first_, last_ - first_, MADV_DONTNEED);  // The GNU C library ignores the POSIX form.
#else
    posix_madvise(start_ + first_, last_ - first_, POSIX_MADV_DONTNEED);
#endif
    first_ = SIZE_MAX;
    last_ = waiting_ = 0;
  }

 private:
  char* start_;
  size_t size_;
  std::mutex mutex_;
  size_t first_ = SIZE_MAX;
  size_t last_ = 0;
  size_t end_ = 0;  // Of the latest part.
  size_t waiting_ = 0;
};

Bytes Bytes::Map(int descriptor, size_t size) {
  Bytes bytes;
  if (size == 0) return bytes;
  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (start == MAP_FAILED) Refuse(absl::ErrnoToStatus(errno, "cannot map it"));
  const auto mapping = std::make_shared<Mapping>(start, size);
  bytes.owner_ = mapping;
  bytes.mapping_ = mapping.get();
  bytes.view_ = {static_cast<const char*>(start), size};
  return bytes;
}

Bytes Bytes::MapFile(const std::filesystem::path& path) {
  const auto failure = [&] { return absl::ErrnoToStatus(errno, absl::StrCat("cannot open ", path.string())); };
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) Refuse(failure());
  const absl::Cleanup closer = [&] { close(descriptor); };
  struct stat facts{};
  if (fstat(descriptor, &facts) != 0) Refuse(failure());
  if (!S_ISREG(facts.st_mode)) Refuse(Invalid(path.string(), " is not a regular file. Give the path of a file."));
  Bytes bytes = At(path.string(), [&] { return Map(descriptor, facts.st_size); });
  if (bytes.mapping_) bytes.mapping_->watch.emplace(path, facts, bytes.view_);
  return bytes;
}

Bytes Bytes::Spill(ChunkSource produce) {
  constexpr const char* kFailure = "cannot write a temporary file. Set TMPDIR to a folder with room";
  std::error_code ignored;
  std::string path = std::filesystem::temp_directory_path(ignored) / "onnx-resume-XXXXXX";
  const int descriptor = mkostemp(path.data(), O_CLOEXEC);
  if (descriptor < 0) Refuse(absl::ErrnoToStatus(errno, kFailure));
  unlink(path.c_str());
  const absl::Cleanup closer = [&] { close(descriptor); };
  size_t size = 0;
  produce([&](std::string_view chunk) {
    size += chunk.size();
    if (!WriteFully(descriptor, chunk)) Refuse(absl::ErrnoToStatus(errno, kFailure));
  });
  return Map(descriptor, size);
}

bool Bytes::may_change() const { return !owner_ || (mapping_ && mapping_->watch); }

void Bytes::RequireUnchanged() const {
  if (mapping_ && mapping_->watch) mapping_->watch->RequireUnchanged();
}

void Bytes::Release(std::string_view part) const {
  if (mapping_ && !part.empty()) mapping_->Release(part, /*may_wait=*/true);
}

void Bytes::ReleaseNow() const {
  if (mapping_ && !view_.empty()) mapping_->Release(view_, /*may_wait=*/false);
}

}  // namespace onnx_resume
