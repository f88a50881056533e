#include "base/bytes.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>

#include "base/output_file.h"
#include "base/status.h"

namespace onnx_resume {
namespace {

constexpr size_t kChunkBytes = size_t{2} << 20;

}  // namespace

class Bytes::Mapping {
 public:
  Mapping(void* start, size_t size) : start_(static_cast<char*>(start)), size_(size) {}
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(start_, size_); }

  // Small parts wait for each other. Reading one byte may map a huge page around it, so those go whole.
  void Release(std::string_view part) {
    constexpr size_t kHugePage = size_t{2} << 20;
    constexpr size_t kLeastCost = size_t{64} << 10;
    const std::scoped_lock lock(mutex_);
    const auto offset = static_cast<size_t>(part.data() - start_);
    first_ = std::min(first_, offset / kHugePage * kHugePage);
    last_ = std::max(last_, std::min(size_, offset + part.size()));
    if ((waiting_ += std::max(part.size(), kLeastCost)) < kChunkBytes) return;
    madvise(start_ + first_, last_ - first_, MADV_DONTNEED);
    first_ = SIZE_MAX;
    last_ = waiting_ = 0;
  }

 private:
  char* start_;
  size_t size_;
  std::mutex mutex_;
  size_t first_ = SIZE_MAX;
  size_t last_ = 0;
  size_t waiting_ = 0;
};

struct Bytes::Expectation {
  Bytes unread;
  uint64_t expected;
  RunningChecksum checksum;
  absl::Status mismatch;
  std::mutex mutex = {};

  // Any chunk but the next is left for Finish.
  void Observe(std::string_view chunk) {
    const std::scoped_lock lock(mutex);
    if (!checksum || chunk.data() != unread.view_.data()) return;
    checksum(chunk);
    unread.view_.remove_prefix(chunk.size());
  }

  absl::Status Finish() {
    const std::scoped_lock lock(mutex);
    if (!checksum) return mismatch;
    RETURN_IF_ERROR(unread.ForEachChunk([&](std::string_view chunk) {
      checksum(chunk);
      return absl::OkStatus();
    }));
    if (std::exchange(checksum, nullptr)({}) == expected) mismatch = absl::OkStatus();
    return mismatch;
  }
};

Bytes::Bytes(std::string owned) {
  auto shared = std::make_shared<const std::string>(std::move(owned));
  view_ = *shared;
  owner_ = std::move(shared);
}

absl::StatusOr<Bytes> Bytes::Map(int descriptor, size_t size) {
  Bytes bytes;
  if (size == 0) return bytes;
  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (start == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map it");
  const auto mapping = std::make_shared<Mapping>(start, size);
  bytes.owner_ = mapping;
  bytes.mapping_ = mapping.get();
  bytes.view_ = {static_cast<const char*>(start), size};
  return bytes;
}

absl::StatusOr<Bytes> Bytes::MapFile(const std::filesystem::path& path) {
  const auto failure = [&] { return absl::ErrnoToStatus(errno, absl::StrCat("cannot open ", path.string())); };
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return failure();
  const absl::Cleanup closer = [&] { close(descriptor); };
  struct stat facts{};
  if (fstat(descriptor, &facts) != 0) return failure();
  if (!S_ISREG(facts.st_mode)) return Invalid(path.string(), " is not a regular file. Give the path of a file.");
  return Within(path.string(), Map(descriptor, facts.st_size));
}

absl::StatusOr<Bytes> Bytes::Spill(ChunkSource produce) {
  constexpr const char* kFailure = "cannot write a temporary file. Set TMPDIR to a folder with room";
  std::error_code ignored;
  std::string path = std::filesystem::temp_directory_path(ignored) / "onnx-resume-XXXXXX";
  const int descriptor = mkostemp(path.data(), O_CLOEXEC);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, kFailure);
  unlink(path.c_str());
  const absl::Cleanup closer = [&] { close(descriptor); };
  size_t size = 0;
  RETURN_IF_ERROR(produce([&](std::string_view chunk) {
    size += chunk.size();
    return WriteFully(descriptor, chunk) ? absl::OkStatus() : absl::ErrnoToStatus(errno, kFailure);
  }));
  return Map(descriptor, size);
}

Bytes Bytes::Borrow(std::string_view memory) {
  Bytes bytes;
  bytes.view_ = memory;
  return bytes;
}

absl::StatusOr<Bytes> Bytes::Slice(uint64_t offset, uint64_t length) const {
  if (offset > size() || length > size() - offset) {
    return Corrupt(length, " bytes are expected at offset ", offset, ", but the data ends at ", size(),
                   ". The file is cut short or damaged; copy or save it again.");
  }
  Bytes part = *this;
  part.view_ = view_.substr(offset, length);
  return part;
}

Bytes Bytes::Expecting(uint64_t expected, RunningChecksum checksum, absl::Status mismatch) const {
  Bytes checked = *this;
  checked.expectation_ = std::make_shared<Expectation>(*this, expected, std::move(checksum), std::move(mismatch));
  return checked;
}

absl::Status Bytes::Verify() const { return expectation_ ? expectation_->Finish() : absl::OkStatus(); }

absl::Status Bytes::ForEachChunk(ChunkSink sink) const {
  for (size_t offset = 0; offset < size(); offset += kChunkBytes) {
    const std::string_view chunk = view_.substr(offset, kChunkBytes);
    if (expectation_) expectation_->Observe(chunk);
    RETURN_IF_ERROR(sink(chunk));
    Release(chunk);
  }
  return Verify();
}

void Bytes::Release(std::string_view part) const {
  if (mapping_ && !part.empty()) mapping_->Release(part);
}

}  // namespace onnx_resume
