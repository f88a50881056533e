// The files beside a model that hold its large tensors. Each is named after its content.
#pragma once

#include <optional>
#include <set>

#include "base/platform/output_file.h"
#include "base/tensor.h"

namespace onnx_resume {

// Tensors of fewer bytes stay in the model. The others begin at multiples of it.
inline constexpr uint64_t kPageBytes = 4096;
// What the name of a data file begins with if any run in the folder may use it.
inline constexpr std::string_view kFrozenStem = "frozen";

class DataFile {
 public:
  struct Entry {
    std::string name;
    const Tensor* tensor;
    uint64_t offset = 0;
    uint64_t checksum = 0;
  };

  // The file will be `<stem>.<hash>.data` beside `model`. A shared one is written only if it is not there, whole.
  DataFile(const OutputFile& model, std::string stem, std::vector<Entry> entries, bool is_shared);

  const std::string& name() const { return name_; }
  const std::vector<Entry>& entries() const { return entries_; }

  // False if another writer has removed the file that this one was to use. Then call Write, without the lock.
  bool Place(const FolderLock& lock);
  void Write();

 private:
  void ReadTensors(OutputFile* copy);
  bool HasFileOfSameSize() const;
  bool IsThere() const;

  const OutputFile& model_;
  std::filesystem::path folder_;
  std::string stem_;
  std::vector<Entry> entries_;
  bool is_shared_;
  uint64_t size_ = 0;
  std::string name_;
  std::optional<OutputFile> written_;
};

// Reads the tensor once. A refusal names it.
uint64_t ChecksumOf(const std::string& name, const Tensor& tensor, ChunkSink also);

// The data files that replacing `model` may leave without a use: those of its name, and the shared ones that it names.
std::set<std::string> DataFilesOf(const std::filesystem::path& model);
// Removes those that no model in the folder names.
void RemoveUnused(const FolderLock& lock, std::set<std::string> data_files);

}  // namespace onnx_resume
