#include "plugin/trainer/provider.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <algorithm>

#include "base/folder.h"
#include "base/platform/system.h"

namespace onnx_resume {
namespace {

using Paths = std::vector<std::filesystem::path>;

Paths ListedIn(const char* variable) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  Paths folders;
  for (const std::string_view folder : absl::StrSplit(value ? value : "", ':', absl::SkipEmpty()))
    folders.emplace_back(folder);
  return folders;
}

Paths Matching(const std::filesystem::path& folder, const std::string& glob) {
  Paths found;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    if (platform::MatchesGlob(glob, entry.path().filename())) found.push_back(entry.path());
  }
  std::ranges::sort(found);
  return found;
}

Paths PackageFoldersOfPython() {
  Paths folders = ListedIn("ONNX_RESUME_PACKAGES");
  if (!folders.empty()) return folders;
  folders = ListedIn("PYTHONPATH");
  const Paths programs = ListedIn("PATH");
  const auto python = std::ranges::find_if(programs, [](const auto& folder) { return IsFile(folder / "python3"); });
  if (python == programs.end()) return folders;
  for (const char* libraries : {"../lib", "../local/lib"}) {
    for (const auto& version : Matching((*python / libraries).lexically_normal(), "python3*"))
      std::ranges::copy(Matching(version, "*-packages"), std::back_inserter(folders));
  }
  return folders;
}

std::filesystem::path Installed(const Paths& folders, const std::string& package, const std::string& glob) {
  for (const auto& folder : folders) {
    if (const Paths found = Matching(folder / package, glob); !found.empty()) return found[0];
  }
  return {};
}

// These providers would otherwise round to fewer bits, and leave the curve.
std::map<std::string, std::string> Float32Options(const std::string& name) {
  if (name == "cuda") return {{"use_tf32", "0"}};
  if (name == "coreml") return {{"ModelFormat", "MLProgram"}, {"MLComputeUnits", "CPUAndGPU"}};
  if (name.starts_with("openvino"))
    return {
        {"load_config", R"({"CPU": {"INFERENCE_PRECISION_HINT": "f32"}, "GPU": {"INFERENCE_PRECISION_HINT": "f32"}})"}};
  return {};
}

}  // namespace

std::string ShortProviderName(std::string_view name) {
  return std::string(absl::StripSuffix(absl::AsciiStrToLower(name), "executionprovider"));
}

std::string Provider::ShortName() const { return ShortProviderName(name); }

bool Provider::IsDefault() const {
  return (name.empty() || ShortName() == "cpu") && options.empty() && library.empty() && runtime.empty();
}

Provider Completed(Provider provider) {
  if (provider.name.empty()) provider.name = "cpu";
  const Paths folders = provider.package_folders.empty() ? PackageFoldersOfPython() : provider.package_folders;
  if (provider.runtime.empty()) provider.runtime = Installed(folders, "onnxruntime/capi", "libonnxruntime.*");
  if (provider.library.empty() && std::ranges::all_of(provider.name, absl::ascii_isalnum))
    provider.library = Installed(folders, "onnxruntime_ep_" + provider.ShortName(), "libonnxruntime_providers_*");
  provider.options.merge(Float32Options(provider.ShortName()));
  return provider;
}

}  // namespace onnx_resume
