// Fused loops, and the random numbers of dropout.
#include <algorithm>

#include "base/refusal.h"
#include "onnx_ext/graph/noise.h"
#include "optimizers/kernel/simd.h"
#include "plugin/trainer/operators/operators.h"

namespace onnx_resume {
namespace {

constexpr auto kHashPrime = static_cast<uint64_t>(noise_hash::kPrime);

// The remainder of a product that has wrapped around in int64. 2^31 leaves 1, and so 2^64 leaves 4.
uint64_t RemainderOf(uint64_t product) {
  uint64_t x = (product & kHashPrime) + (product >> 31) - (product >> 63 << 2);
  x = (x & kHashPrime) + (x >> 31);
  return std::min(x, x - kHashPrime);
}

// Its inputs are the count, and two keys for each round.
void Draw(OperatorCall& call) {
  constexpr int64_t kTask = 1 << 15;
  const int64_t count = std::max<int64_t>(call.inputs.at(0).integers()[0], 0);
  std::array<uint64_t, size_t{2} * noise_hash::kRounds> keys{};
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = call.inputs.at(i + 1).integers()[0];
  float* const result = call.Output(0, {count});
  call.ParallelFor((count + kTask - 1) / kTask, [&](int64_t task) {
    Vectorized([keys, result, begin = task * kTask, end = std::min(count, (task + 1) * kTask)](auto /*simd*/) {
      const uint64_t* const key = keys.data();
      for (int64_t i = begin; i < end; ++i) {
        auto hash = static_cast<uint64_t>(i);
#pragma GCC unroll 4
        for (size_t k = 0; k < keys.size(); k += 2) hash = RemainderOf((hash + key[k]) * (hash + key[k + 1]));
        result[i] = (static_cast<float>(static_cast<int32_t>(hash >> 8)) + 0.5F) / float{noise_hash::kLevels};
      }
    });
  });
}

}  // namespace

Operator NewDraw(AttributeReader /*attribute*/) { return Draw; }

Operator NewLoop(AttributeReader attribute) {
  return [formula = LoopFormula::Decoded(attribute("formula"))](OperatorCall& call) {
    std::vector<LoopInput> inputs;
    for (OperatorCall::Input& input : call.inputs) {
      const bool is_shape = input.dtype == DType::kInt64;
      inputs.push_back({is_shape ? nullptr : input.data, input.dtype == DType::kBool,
                        is_shape ? Shape(input.integers().begin(), input.integers().end()) : std::move(input.shape)});
      if (!IsStatic(inputs.back().shape)) Refuse(Invalid("Expand is given a negative size"));
    }
    RunBroadcastLoop(
        formula, inputs, [&](size_t index, const Shape& shape) { return call.Output(index, shape); },
        [&](int64_t count, absl::FunctionRef<void(int64_t)> task) { call.ParallelFor(count, task); });
  };
}

}  // namespace onnx_resume
