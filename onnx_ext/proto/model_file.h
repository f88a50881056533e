// ONNX files on disk. Unlike ONNX's own helpers, these also handle the external data of training_info.
#pragma once

#include <filesystem>
#include <functional>
#include <set>

#include "base/platform/output_file.h"
#include "onnx_ext/model.h"

namespace onnx_resume {

// A quick look at the first bytes.
bool LooksLikeOnnx(std::string_view bytes);

// Large initializers are mapped, not read. External data must lie in the model's own folder.
// With `copy_inline`, the model no longer depends on the file itself, which its user may then overwrite.
Model ReadModel(const std::filesystem::path& path, bool copy_inline = false);

// What a file shows of itself without its weights or its data file.
struct ModelOutline {
  std::string producer;
  bool has_training = false;
  std::map<std::string, std::string> metadata = {};
  int64_t count = 0;  // Of the algorithm's initializer `counter`.
};
// Nothing if it is no whole model.
std::optional<ModelOutline> OutlineOfFile(const Bytes& bytes, std::string_view counter);

inline constexpr uint64_t kInlineLimit = uint64_t{64} << 20;

// XXH3 of each initializer, by name.
using Checksums = std::map<std::string, uint64_t>;

struct WriteOptions {
  // Initializers that total more go to `<name>.<hash of the data>.data` beside the file. That name is new whenever
  // the content is, so renaming the model file replaces the pair at one stroke.
  uint64_t inline_limit = kInlineLimit;
  // Initializers that training leaves as they are. If they alone total more, they go to a file that later saves share.
  std::set<std::string> frozen = {};
  // Gives the metadata, once the tensors have passed.
  std::function<std::map<std::string, std::string>(const Checksums&)> metadata = {};
  // May refuse, when all is written and nothing in the folder has changed yet.
  std::function<void()> confirm = {};
  // Runs when all is on disk, just before the file gets its name. Its argument is the content of the file.
  std::function<void(const FolderLock&, std::string_view)> before_rename = {};
};

// Returns the names of the files, for a message.
std::string WriteModel(const Model& model, const std::filesystem::path& path, const WriteOptions& options = {});

}  // namespace onnx_resume
