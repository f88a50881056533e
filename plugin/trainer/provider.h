// Which execution provider of ONNX Runtime computes a step, and where its libraries are.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace onnx_resume {

struct Provider {
  // Such as "cuda" or "CUDAExecutionProvider".
  std::string name;
  std::map<std::string, std::string> options = {};
  // A plugin, and the ONNX Runtime that loads it. By default they come from the user's Python packages.
  std::filesystem::path library = {};
  std::filesystem::path runtime = {};
  // Where those are installed. By default that is where the Python on PATH has them.
  std::vector<std::filesystem::path> package_folders = {};

  // In lower case, and without "ExecutionProvider".
  std::string ShortName() const;
  // Our own ONNX Runtime on the CPU.
  bool IsDefault() const;
  bool NeedsPortableStep() const { return !IsDefault() && ShortName() != "cpu" && ShortName() != "cuda"; }
};

std::string ShortProviderName(std::string_view name);

// With the libraries that are installed, and with the options under which the provider computes in float32.
Provider Completed(Provider provider);

}  // namespace onnx_resume
