#include "base/bytes.h"

#include <mutex>

#include "base/platform/system.h"
#include "base/refusal.h"

namespace onnx_resume {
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

  void Finish() {
    const std::scoped_lock lock(mutex);
    if (checksum) {
      unread.ForEachChunk([&](std::string_view chunk) { checksum(chunk); });
      if (std::exchange(checksum, nullptr)({}) == expected) mismatch = absl::OkStatus();
    }
    OrRefuse(mismatch);
  }
};

Bytes::Bytes(std::string owned) {
  auto shared = std::make_shared<const std::string>(std::move(owned));
  view_ = *shared;
  owner_ = std::move(shared);
}

Bytes Bytes::Filled(size_t size, absl::FunctionRef<void(char*)> fill) {
  const std::shared_ptr<char> memory(platform::AllocateAligned(size), std::free);
  fill(memory.get());
  Bytes bytes = Borrow({memory.get(), size});
  bytes.owner_ = memory;
  return bytes;
}

Bytes Bytes::Borrow(std::string_view memory) {
  Bytes bytes;
  bytes.view_ = memory;
  return bytes;
}

Bytes Bytes::Slice(uint64_t offset, uint64_t length) const {
  if (offset > size() || length > size() - offset) {
    Refuse(Corrupt(length, " bytes are expected at offset ", offset, ", but the data ends at ", size(),
                   ". The file is cut short or damaged; copy or save it again."));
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

void Bytes::Verify() const {
  RequireUnchanged();
  if (expectation_) expectation_->Finish();
}

void Bytes::ForEachChunk(ChunkSink sink) const {
  for (size_t offset = 0; offset < size(); offset += kChunkBytes) {
    const std::string_view chunk = view_.substr(offset, kChunkBytes);
    if (expectation_) expectation_->Observe(chunk);
    sink(chunk);
    Release(chunk);
  }
  Verify();
}

}  // namespace onnx_resume
