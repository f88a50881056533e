#include "onnx_ext/proto/data_files.h"

#include <absl/strings/match.h>

#include <algorithm>

#include "base/folder.h"
#include "onnx_ext/proto/hollow.h"
#include "onnx_ext/proto/model_file.h"

namespace onnx_resume {
namespace {

namespace fs = std::filesystem;

constexpr size_t kHashDigits = 16;
constexpr std::string_view kDataSuffix = ".data";

bool IsDataFile(std::string_view name, std::string_view stem) {
  const size_t first = stem.size() + 1;
  return name.size() == first + kHashDigits + kDataSuffix.size() && name.starts_with(absl::StrCat(stem, ".")) &&
         name.ends_with(kDataSuffix) && name.find_first_not_of("0123456789abcdef", first) == first + kHashDigits;
}

fs::path FolderOf(const fs::path& file) { return file.has_parent_path() ? file.parent_path() : "."; }

std::vector<fs::path> FilesIn(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (IsFile(entry)) files.push_back(entry);
  }
  return files;
}

// A model without its tensors. Empty for another kind of file, and nothing for one that may not be read.
std::optional<std::string> TextOfModel(const fs::path& path) {
  const absl::StatusOr<Bytes> bytes = Catching([&] { return MapIfFile(path); });
  if (!bytes.ok()) return std::nullopt;
  return LooksLikeOnnx(bytes->view()) ? Attempt([&] { return Hollowed(bytes->view()); }).value_or("") : "";
}

}  // namespace

DataFile::DataFile(const OutputFile& model, std::string stem, std::vector<Entry> entries, bool is_shared)
    : model_(model),
      folder_(FolderOf(model.destination())),
      stem_(std::move(stem)),
      entries_(std::move(entries)),
      is_shared_(is_shared) {
  for (Entry& entry : entries_) {
    entry.offset = (size_ + kPageBytes - 1) / kPageBytes * kPageBytes;
    size_ = entry.offset + entry.tensor->byte_size();
  }
  if (is_shared && HasFileOfSameSize()) {
    ReadTensors(nullptr);
    if (IsThere()) return;
  }
  Write();
}

void DataFile::Write() {
  OutputFile& file = written_.emplace(model_.Companion());
  ReadTensors(&file);
  file.Sync();
}

void DataFile::ReadTensors(OutputFile* copy) {
  const RunningChecksum content = Xxh3();
  // Only runs with the same readers share a file.
  if (is_shared_) content(absl::StrCat(model_.permissions(), " "));
  for (Entry& entry : entries_) {
    if (copy) copy->Write(std::string(entry.offset - copy->size(), '\0'));
    entry.checksum = ChecksumOf(entry.name, *entry.tensor, [&](std::string_view chunk) {
      if (copy) copy->Write(chunk);
    });
    content(absl::StrCat(entry.offset + entry.tensor->byte_size(), " ", entry.checksum, " "));
  }
  name_ = absl::StrCat(stem_, ".", absl::Hex(content({}), absl::kZeroPad16), kDataSuffix);
}

bool DataFile::HasFileOfSameSize() const {
  return std::ranges::any_of(FilesIn(folder_), [&](const fs::path& file) {
    std::error_code ignored;
    return IsDataFile(file.filename().string(), stem_) && fs::file_size(file, ignored) == size_;
  });
}

// A save must not rest on a file that has been damaged since.
bool DataFile::IsThere() const {
  const auto is_whole = [&] {
    const Bytes bytes = MapBeside(model_.destination(), name_);
    return std::ranges::all_of(entries_, [&](const Entry& entry) {
      const Tensor& tensor = *entry.tensor;
      return Tensor::View(tensor.dtype(), tensor.shape(), bytes.Slice(entry.offset, tensor.byte_size())).Checksum() ==
             entry.checksum;
    });
  };
  return Catching(is_whole).value_or(false);
}

bool DataFile::Place(const FolderLock& lock) {
  if (written_) written_->Rename(lock, name_);
  return written_ || IsFile(folder_ / name_);
}

std::set<std::string> DataFilesOf(const fs::path& model) {
  std::set<std::string> names;
  std::optional<std::string> text;
  for (const fs::path& file : FilesIn(FolderOf(model))) {
    const std::string name = file.filename();
    const bool is_shared = IsDataFile(name, kFrozenStem);
    if (is_shared && !text) text = TextOfModel(model).value_or("");
    if (is_shared ? absl::StrContains(text.value_or(""), name) : IsDataFile(name, model.filename().string()))
      names.insert(name);
  }
  return names;
}

void RemoveUnused(const FolderLock& lock, std::set<std::string> data_files) {
  for (const fs::path& other : FilesIn(lock.folder())) {
    if (data_files.empty()) return;
    if (data_files.contains(other.filename())) continue;
    const std::optional<std::string> text = TextOfModel(other);
    // Another user's run, which we may not read, could name any shared file.
    std::erase_if(data_files, [&](const std::string& name) {
      return text ? absl::StrContains(*text, name) : IsDataFile(name, kFrozenStem);
    });
  }
  std::error_code ignored;
  for (const std::string& name : data_files) fs::remove(lock.folder() / name, ignored);
}

uint64_t ChecksumOf(const std::string& name, const Tensor& tensor, ChunkSink also) {
  const RunningChecksum checksum = Xxh3();
  const absl::Status status = Attempt([&] {
    tensor.ForEachChunk([&](std::string_view chunk) {
      checksum(chunk);
      also(chunk);
    });
  });
  OrRefuse(absl::IsDataLoss(status) ? Within("the tensor '" + name + "'", status) : status);
  return checksum({});
}

}  // namespace onnx_resume
