#include "converters/containers/archive.h"

#include <zip.h>

#include <charconv>
#include <memory>

#include "optimizers/support/status.h"

namespace onnx_resume {
namespace {

constexpr int64_t kMaxMembers = 1'000'000;

// libzip does not tell where a member's data lies, but a source of our own sees where it reads.
struct ZipSource {
  std::string_view bytes;
  zip_uint64_t position = 0;
  zip_error_t error{};

  static zip_int64_t Serve(void* self, void* data, zip_uint64_t length, zip_source_cmd_t command) {
    auto& [bytes, position, error] = *static_cast<ZipSource*>(self);
    switch (command) {
      case ZIP_SOURCE_READ:
        length = bytes.copy(static_cast<char*>(data), length, position);
        position += length;
        return static_cast<zip_int64_t>(length);
      case ZIP_SOURCE_SEEK: {
        const zip_int64_t target = zip_source_seek_compute_offset(position, bytes.size(), data, length, &error);
        if (target < 0) return -1;
        position = target;
        return 0;
      }
      case ZIP_SOURCE_STAT: {
        auto* facts = static_cast<zip_stat_t*>(data);
        facts->valid |= ZIP_STAT_SIZE;
        facts->size = bytes.size();
        return sizeof(zip_stat_t);
      }
      case ZIP_SOURCE_TELL: return static_cast<zip_int64_t>(position);
      case ZIP_SOURCE_ERROR: return zip_error_to_data(&error, data, length);
      case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      default: return 0;
    }
  }
};

absl::Status Damaged(std::string_view what, std::string_view cause) {
  return Corrupt(what, " is cut short or damaged (", cause, "). Copy or save the file again.");
}

absl::StatusOr<Bytes> ReadMember(zip_t* archive, const zip_stat_t& facts, const ZipSource& source, const Bytes& bytes) {
  const std::string what = absl::StrCat("the zip member ", facts.name);
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(zip_fopen_index(archive, facts.index, 0), zip_fclose);
  if (!file) return Damaged(what, zip_strerror(archive));
  const bool stored = facts.comp_method == ZIP_CM_STORE;
  std::string inflated;
  std::string chunk(std::min<uint64_t>(facts.size, uint64_t{1} << 20) + 1, '\0');
  uint64_t total = 0;
  uint64_t start = 0;
  for (zip_int64_t count = 0; (count = zip_fread(file.get(), chunk.data(), chunk.size())) != 0; total += count) {
    // torch.save can be told to write no checksums.
    if (count < 0 && facts.crc == 0 && total == facts.size &&
        zip_error_code_zip(zip_file_get_error(file.get())) == ZIP_ER_CRC)
      break;
    if (count < 0) return Damaged(what, zip_file_strerror(file.get()));
    if (total + count > facts.size) return Damaged(what, "it is longer than its header says");
    if (total == 0) start = source.position - count;
    if (!stored) inflated.append(chunk, 0, count);
  }
  if (stored) return bytes.Slice(start, total);
  return Bytes(std::move(inflated));
}

std::string_view Field(std::string_view header, size_t offset, size_t length) {
  const std::string_view field = header.substr(offset, length);
  return field.substr(0, field.find('\0'));
}

}  // namespace

bool LooksLikeZip(std::string_view bytes) { return bytes.starts_with("PK\x03\x04") || bytes.starts_with("PK\x05\x06"); }
bool LooksLikeTar(std::string_view bytes) { return bytes.size() >= 512 && bytes.substr(257, 5) == "ustar"; }

absl::StatusOr<Members> ReadZip(const Bytes& bytes, absl::FunctionRef<bool(std::string_view)> wanted) {
  ZipSource source{bytes.view()};
  zip_source_t* handle = zip_source_function_create(ZipSource::Serve, &source, &source.error);
  const std::unique_ptr<zip_t, decltype(&zip_discard)> archive(zip_open_from_source(handle, ZIP_RDONLY, &source.error),
                                                               zip_discard);
  if (!archive) {
    zip_source_free(handle);
    absl::Status damaged = Damaged("the zip archive", zip_error_strerror(&source.error));
    zip_error_fini(&source.error);
    return damaged;
  }
  const int64_t count = zip_get_num_entries(archive.get(), 0);
  if (count > kMaxMembers) return Invalid("the zip archive has more than ", kMaxMembers, " members");
  Members members;
  for (int64_t index = 0; index < count; ++index) {
    zip_stat_t facts;
    if (zip_stat_index(archive.get(), index, 0, &facts) != 0)
      return Damaged("the zip archive", zip_strerror(archive.get()));
    if (!wanted(facts.name)) continue;
    ASSIGN_OR_RETURN(members[facts.name], ReadMember(archive.get(), facts, source, bytes));
  }
  return members;
}

absl::StatusOr<Members> ReadTar(const Bytes& bytes) {
  constexpr uint64_t kBlock = 512;
  Members members;
  for (uint64_t offset = 0; offset < bytes.size() && bytes.view()[offset] != '\0';) {
    ASSIGN_OR_RETURN(const Bytes header, bytes.Slice(offset, kBlock));
    const std::string_view octal = Field(header.view(), 124, 12);
    uint64_t size = 0;
    if (std::from_chars(octal.begin(), octal.end(), size, 8).ec != std::errc())
      return Damaged("the tar archive", "a size is not a number");
    ASSIGN_OR_RETURN(const Bytes content, bytes.Slice(offset + kBlock, size));
    if (header.view()[156] == '0') members[std::string(Field(header.view(), 0, 100))] = content;
    offset += kBlock + (size + kBlock - 1) / kBlock * kBlock;
  }
  return members;
}

}  // namespace onnx_resume
