#include "converters/containers/archive.h"

#include <zip.h>
#include <zlib-ng.h>

#include <charconv>
#include <memory>

#include "base/limits.h"

namespace onnx_resume {
namespace {

constexpr uint64_t kMostInflatedInMemory = uint64_t{64} << 20;

// libzip does not tell where a member's data lies, but a source of our own sees where it reads.
struct ZipSource {
  const Bytes& file;
  zip_uint64_t position = 0;
  uint64_t allowance = limits::kZipDirectoryBytes;  // What libzip may still read. It keeps the directory in memory.
  zip_error_t error{};

  static zip_int64_t Serve(void* self, void* data, zip_uint64_t length, zip_source_cmd_t command) {
    auto& [file, position, allowance, error] = *static_cast<ZipSource*>(self);
    const std::string_view bytes = file.view();
    switch (command) {
      case ZIP_SOURCE_READ:
        if ((allowance -= std::min(length, allowance)) == 0) return -1;
        length = bytes.copy(static_cast<char*>(data), length, position);
        file.Release(bytes.substr(position, length));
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

void Inflate(zip_file_t* file, uint64_t size, const std::string& what, ChunkSink sink) {
  std::string chunk(std::min<uint64_t>(size, uint64_t{1} << 20) + 1, '\0');
  for (zip_int64_t count = 0; (count = zip_fread(file, chunk.data(), chunk.size())) != 0; size -= count) {
    if (count < 0) Refuse(Damaged(what, zip_file_strerror(file)));
    if (std::cmp_greater(count, size)) Refuse(Damaged(what, "it is longer than its header says"));
    sink(std::string_view(chunk).substr(0, count));
  }
  if (size > 0) Refuse(Damaged(what, "it is shorter than its header says"));
}

Bytes ReadMember(zip_t* archive, const zip_stat_t& facts, const ZipSource& source, bool spills) {
  const std::string what = absl::StrCat("the zip member ", facts.name);
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(zip_fopen_index(archive, facts.index, 0), zip_fclose);
  if (!file) Refuse(Damaged(what, zip_strerror(archive)));
  if (facts.comp_method != ZIP_CM_STORE) {
    if (spills) return Bytes::Spill([&](ChunkSink sink) { return Inflate(file.get(), facts.size, what, sink); });
    std::string inflated;
    Inflate(file.get(), facts.size, what, [&](std::string_view chunk) { inflated += chunk; });
    return Bytes(std::move(inflated));
  }
  if (facts.size != facts.comp_size) Refuse(Damaged(what, "its two sizes differ"));
  if (facts.size == 0) return Bytes();
  if (char first = 0; zip_fread(file.get(), &first, 1) != 1) Refuse(Damaged(what, zip_file_strerror(file.get())));
  const Bytes content = At(what, [&] { return source.file.Slice(source.position - 1, facts.size); });
  // torch.save can be told to write no checksums.
  return facts.crc == 0 ? content : content.Expecting(facts.crc, Crc32(), Damaged(what, "its checksum is wrong"));
}

absl::Status TooManyMembers() {
  return Invalid("the archive has more than ", limits::kEntries, " members or ", limits::kZipDirectoryBytes >> 20,
                 " MiB of names, which is the limit. Save it in several files.");
}

std::string_view Field(std::string_view header, size_t offset, size_t length) {
  const std::string_view field = header.substr(offset, length);
  return field.substr(0, field.find('\0'));
}

}  // namespace

bool LooksLikeZip(std::string_view bytes) { return bytes.starts_with("PK\x03\x04") || bytes.starts_with("PK\x05\x06"); }
bool LooksLikeTar(std::string_view bytes) { return bytes.size() >= 512 && bytes.substr(257, 5) == "ustar"; }

RunningChecksum Crc32() {
  return [crc = uint32_t{0}](std::string_view part) mutable {
    return crc = part.empty() ? crc : zng_crc32_z(crc, reinterpret_cast<const uint8_t*>(part.data()), part.size());
  };
}

Members ReadZip(const Bytes& bytes, absl::FunctionRef<MemberUse(std::string_view, uint64_t)> take) {
  ZipSource source{bytes};
  zip_source_t* handle = zip_source_function_create(ZipSource::Serve, &source, &source.error);
  const std::unique_ptr<zip_t, decltype(&zip_discard)> archive(zip_open_from_source(handle, ZIP_RDONLY, &source.error),
                                                               zip_discard);
  if (!archive) {
    zip_source_free(handle);
    absl::Status damaged = Damaged("the zip archive", zip_error_strerror(&source.error));
    zip_error_fini(&source.error);
    Refuse(source.allowance == 0 ? TooManyMembers() : damaged);
  }
  source.allowance = UINT64_MAX;
  const auto count = static_cast<size_t>(zip_get_num_entries(archive.get(), 0));
  if (count > limits::kEntries) Refuse(TooManyMembers());
  std::vector<std::pair<zip_stat_t, MemberUse>> taken;
  limits::Expansion expansion(bytes.size());
  for (size_t index = 0; index < count; ++index) {
    zip_stat_t facts;
    if (zip_stat_index(archive.get(), index, 0, &facts) != 0)
      Refuse(Damaged("the zip archive", zip_strerror(archive.get())));
    const MemberUse how = take(facts.name, facts.size);
    if (how == MemberUse::kNot) continue;
    if (facts.comp_size > bytes.size())
      Refuse(Damaged(absl::StrCat("the zip member ", facts.name), "it is larger than the file"));
    expansion.Take(static_cast<double>(facts.size));
    taken.emplace_back(facts, how);
  }
  Members members;
  uint64_t inflated = 0;
  for (const auto& [facts, how] : taken) {
    if (facts.comp_method != ZIP_CM_STORE) inflated += facts.size;
    // A process may have only some 65,000 mappings.
    const bool spills = inflated > kMostInflatedInMemory && facts.size > (uint64_t{256} << 10);
    const Bytes member = ReadMember(archive.get(), facts, source, spills);
    if (how == MemberUse::kVerified) member.Verify();
    members[facts.name] = member;
  }
  return members;
}

Members ReadTar(const Bytes& bytes) {
  constexpr uint64_t kBlock = 512;
  Members members;
  for (uint64_t offset = 0; offset < bytes.size() && bytes.view()[offset] != '\0';) {
    const Bytes header = bytes.Slice(offset, kBlock);
    const std::string_view octal = Field(header.view(), 124, 12);
    uint64_t size = 0;
    if (std::from_chars(octal.begin(), octal.end(), size, 8).ec != std::errc())
      Refuse(Damaged("the tar archive", "a size is not a number"));
    const Bytes content = bytes.Slice(offset + kBlock, size);
    if (header.view()[156] == '0') members[std::string(Field(header.view(), 0, 100))] = content;
    if (members.size() > limits::kEntries) Refuse(TooManyMembers());
    offset += kBlock + (size + kBlock - 1) / kBlock * kBlock;
  }
  return members;
}

}  // namespace onnx_resume
