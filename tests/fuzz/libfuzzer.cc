// The entry point for libFuzzer. ONNX_RESUME_FUZZ names the target.
#include <cstdint>
#include <cstdlib>
#include <iostream>

#include "base/registry.h"
#include "tests/fuzz/targets.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace onnx_resume;  // NOLINT(google-build-using-namespace)
  static const testing::FuzzTarget* target = FindEntry(testing::FuzzTargets(), std::getenv("ONNX_RESUME_FUZZ"));
  const absl::Status status = testing::Fuzz(*target, {reinterpret_cast<const char*>(data), size});
  if (absl::IsInternal(status)) {
    std::cerr << status << '\n';
    std::abort();
  }
  return 0;
}
