#include "converters/containers/data_files.h"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "converters/containers/archive.h"
#include "converters/containers/safetensors.h"

namespace onnx_resume {
namespace {

Arrays ArraysInFile(const std::filesystem::path& path) {
  const Bytes bytes = Bytes::MapFile(path);
  if (LooksLikeZip(bytes.view())) return ReadNpz(path);
  if (!LooksLikeSafetensors(bytes.view())) {
    Refuse(Invalid(path.string(), bytes.size() == 0 ? " is empty" : " is not an .npz archive or safetensors",
                   ". Write it with numpy.savez(path, x=..., y=...), or give a folder with x.npy and y.npy."));
  }
  Arrays arrays;
  for (const auto& [name, tensor] : At(path.string(), [&] { return ReadSafetensors(bytes).tensors; }))
    arrays[name] = tensor;
  return arrays;
}

// "part-10.npz" gives "part-#.npz" and 10, so that it comes after "part-9.npz".
std::pair<std::string, std::vector<double>> PatternAndNumbers(const std::filesystem::path& path) {
  std::pair<std::string, std::vector<double>> split;
  auto& [pattern, numbers] = split;
  for (bool is_in_number = false; const char letter : path.filename().string()) {
    const bool starts_number = !std::exchange(is_in_number, absl::ascii_isdigit(letter)) && is_in_number;
    if (starts_number) numbers.push_back(0);
    if (starts_number || !is_in_number) pattern += is_in_number ? '#' : letter;
    if (is_in_number) numbers.back() = 10 * numbers.back() + (letter - '0');
  }
  return split;
}

}  // namespace

DataFiles ReadDataFiles(const std::filesystem::path& path) {
  if (!std::filesystem::is_directory(path)) return {ArraysInFile(path)};
  const auto extension = [](const std::filesystem::path& file) {
    return absl::AsciiStrToLower(file.extension().string());
  };
  std::vector<std::filesystem::path> files;
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(path)) {
    const bool holds_arrays =
        extension(file) == ".npy" || extension(file) == ".npz" || extension(file) == ".safetensors";
    if (holds_arrays && !file.filename().string().starts_with('.')) files.push_back(file);
  }
  if (files.empty())
    Refuse(Invalid(path.string(), " has no .npy, .npz or .safetensors file. Save each array there, as in x.npy."));
  std::ranges::sort(files, {}, [](const auto& file) { return std::pair(PatternAndNumbers(file), file); });

  DataFiles data;
  std::map<std::string, std::filesystem::path> first_file;
  for (const std::filesystem::path& file : files) {
    const Arrays arrays = extension(file) != ".npy"
                              ? ArraysInFile(file)
                              : Arrays{{file.stem(), Attempt([&] { return ReadNpy(Bytes::MapFile(file)); })}};
    for (const auto& [name, array] : arrays) {
      const auto [first, is_new] = first_file.emplace(name, file);
      if (PatternAndNumbers(first->second).first != PatternAndNumbers(file).first) {
        Refuse(Invalid(path.string(), ": both ", first->second.filename().string(), " and ", file.filename().string(),
                       " have the array '", name,
                       "'. Give one of them, or name shards alike, as in part-1 and part-2."));
      }
      if (is_new || !array.ok()) data.arrays[name] = array;
      if (!is_new && array.ok()) data.later_shards[name].push_back(*array);
    }
  }
  return data;
}

}  // namespace onnx_resume
