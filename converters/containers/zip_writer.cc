#include "converters/containers/zip_writer.h"

#include "base/refusal.h"
#include "converters/containers/archive.h"

namespace onnx_resume {
namespace {

constexpr uint64_t kAlignment = 64;
constexpr uint16_t kVersion = 45;
constexpr uint32_t kSeeZip64 = 0xffffffff;

template <typename... Numbers>
std::string Packed(Numbers... numbers) {
  std::string bytes;
  (bytes.append(reinterpret_cast<const char*>(&numbers), sizeof(numbers)), ...);
  return bytes;
}

uint16_t Short(size_t number) { return static_cast<uint16_t>(number); }

// What both headers of a member have in common. The flags say that the checksum follows the content, and that the
// name is UTF-8. The date is fixed, so that the same run gives the same bytes.
std::string Description(uint32_t checksum, const std::string& name, size_t extra_size) {
  return Packed(kVersion, Short(0x808), Short(0), Short(0), Short(0x21), checksum, kSeeZip64, kSeeZip64,
                Short(name.size()), Short(extra_size));
}

}  // namespace

void ZipWriter::Add(const std::string& name, uint64_t size, ChunkSource produce) {
  constexpr size_t kHeaderAndExtras = 30 + 20 + 4;
  const uint64_t offset = file_.size();
  const size_t padding = (kAlignment - (offset + kHeaderAndExtras + name.size()) % kAlignment) % kAlignment;
  const std::string extra =
      absl::StrCat(Packed(Short(1), Short(16), size, size), "FB", Packed(Short(padding)), std::string(padding, '\0'));
  file_.Write(absl::StrCat("PK\x03\x04", Description(0, name, extra.size()), name, extra));
  const RunningChecksum crc = Crc32();
  produce([&](std::string_view chunk) {
    crc(chunk);
    return file_.Write(chunk);
  });
  const auto checksum = static_cast<uint32_t>(crc({}));
  const std::string place = Packed(Short(1), Short(24), size, size, offset);
  absl::StrAppend(&directory_, "PK\x01\x02", Packed(kVersion), Description(checksum, name, place.size()),
                  Packed(Short(0), Short(0), Short(0), uint32_t{0}, kSeeZip64), name, place);
  ++members_;
  return file_.Write("PK\x07\x08" + Packed(checksum, size, size));
}

void ZipWriter::Finish() {
  const uint64_t offset = file_.size();
  const uint64_t size = directory_.size();
  return file_.Write(absl::StrCat(
      directory_, "PK\x06\x06", Packed(uint64_t{44}, kVersion, kVersion, uint64_t{0}, members_, members_, size, offset),
      "PK\x06\x07", Packed(uint32_t{0}, offset + size, uint32_t{1}), "PK\x05\x06",
      Packed(uint32_t{0}, kSeeZip64, kSeeZip64, kSeeZip64, Short(0))));
}

}  // namespace onnx_resume
