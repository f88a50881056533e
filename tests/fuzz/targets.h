// Each parser as a function of bytes. It may refuse them, but must neither crash, hang nor swell.
#pragma once

#include <absl/status/status.h>

#include <string_view>
#include <vector>

namespace onnx_resume::testing {

struct FuzzTarget {
  std::string_view name;  // Also that of its folder in corpus/.
  void (*parse)(std::string_view input);
};

const std::vector<FuzzTarget>& FuzzTargets();
// The status is kInternal if the input met a bug of ours, which is no clean refusal.
absl::Status Fuzz(const FuzzTarget& target, std::string_view input);

}  // namespace onnx_resume::testing
