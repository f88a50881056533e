#include "optimizers/support/bytes.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "optimizers/support/status.h"

namespace onnx_resume {
namespace {

constexpr size_t kChunkBytes = size_t{4} << 20;

void ReleasePages(std::string_view range) {
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const size_t lead = reinterpret_cast<uintptr_t>(range.data()) % page;
  madvise(const_cast<char*>(range.data()) - lead, range.size() + lead, MADV_DONTNEED);
}

}  // namespace

Bytes::Bytes(std::string owned) {
  auto shared = std::make_shared<const std::string>(std::move(owned));
  view_ = *shared;
  owner_ = std::move(shared);
}

absl::StatusOr<Bytes> Bytes::MapFile(const std::filesystem::path& path) {
  const auto failure = [&] { return absl::ErrnoToStatus(errno, absl::StrCat("cannot open ", path.string())); };
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return failure();
  const absl::Cleanup closer = [&] { close(descriptor); };
  struct stat facts{};
  if (fstat(descriptor, &facts) != 0) return failure();
  if (!S_ISREG(facts.st_mode)) return Invalid(path.string(), " is not a regular file. Give the path of a file.");

  Bytes bytes;
  const auto size = static_cast<size_t>(facts.st_size);
  if (size == 0) return bytes;
  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (start == MAP_FAILED) return failure();
  bytes.owner_ = std::shared_ptr<void>(start, [size](void* mapping) { munmap(mapping, size); });
  bytes.view_ = {static_cast<const char*>(start), size};
  bytes.mapped_ = true;
  return bytes;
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

absl::Status Bytes::ForEachChunk(ChunkSink sink) const {
  for (size_t offset = 0; offset < size(); offset += kChunkBytes) {
    const std::string_view chunk = view_.substr(offset, kChunkBytes);
    RETURN_IF_ERROR(sink(chunk));
    if (mapped_) ReleasePages(chunk);
  }
  return absl::OkStatus();
}

}  // namespace onnx_resume
