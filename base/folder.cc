#include "base/folder.h"

#include <algorithm>

#include "base/refusal.h"

namespace onnx_resume {
namespace {

namespace fs = std::filesystem;

bool IsWithin(const fs::path& path, const fs::path& folder) {
  return !folder.empty() && std::ranges::mismatch(folder, path).in1 == folder.end();
}

}  // namespace

bool IsFile(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

Bytes MapBeside(const fs::path& namer, const std::string& name) {
  const fs::path relative = fs::path(name).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == ".." || name.find('\0') != std::string::npos)
    Refuse(Invalid("it names the file '", name, "', outside its own folder. Keep a checkpoint's files together."));
  std::error_code ignored;
  const fs::path folder = fs::canonical(fs::absolute(namer).parent_path(), ignored);
  // The namer may itself be a link, such as latest.onnx.
  const fs::path real_folder = fs::canonical(namer, ignored).parent_path();
  const fs::path path =
      IsFile(folder / relative) || !IsFile(real_folder / relative) ? folder / relative : real_folder / relative;
  const fs::path target = fs::canonical(path, ignored);
  if (target.empty()) return Bytes::MapFile(namer.parent_path() / relative);
  const bool is_blob =
      target.parent_path().filename() == "blobs" && IsWithin(folder, target.parent_path().parent_path() / "snapshots");
  if (!IsWithin(target, folder) && !IsWithin(target, real_folder) && !is_blob) {
    Refuse(Invalid("it names the file '", name,
                   "', a link that leads outside its own folder. Put the file itself there."));
  }
  return Bytes::MapFile(target);
}

}  // namespace onnx_resume
