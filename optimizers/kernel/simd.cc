#include "optimizers/kernel/simd.h"

#include <absl/strings/numbers.h>

#include <cstdlib>

namespace onnx_resume {
namespace {

int ChooseLanes() {
#ifdef ONNX_RESUME_X86
  int most = 0;
  if (const char* limit = std::getenv("ONNX_RESUME_LANES"); !limit || !absl::SimpleAtoi(limit, &most)) most = 16;
  if (most >= 16 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
    return 16;
  if (most >= 8 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
  return 4;
}

}  // namespace

int VectorLanes() {
  static const int lanes = ChooseLanes();
  return lanes;
}

}  // namespace onnx_resume
