// Formulas such as `a * b + c` cannot return a Status at each operator. Code that builds graphs or reads configs
// calls Refuse instead, and the public function around it turns that back into a Status with Catching.
#pragma once

#include <cstdint>
#include <exception>
#include <type_traits>

#include "base/status.h"

namespace onnx_resume {

struct Refusal {
  absl::Status status;
};

[[noreturn]] inline void Refuse(absl::Status status) { throw Refusal{std::move(status)}; }

inline void OrRefuse(absl::Status status) {
  if (!status.ok()) Refuse(std::move(status));
}

template <typename T>
T OrRefuse(absl::StatusOr<T> result) {
  OrRefuse(result.status());
  return *std::move(result);
}

// A library's own exception means that the input did not have the expected structure. One from the standard library,
// such as an index out of range, means that we failed to check something, and is reported as our bug.
absl::Status StatusOf(const std::exception& error);

// How many such bugs there have been. A caller that tries another way after a failure would hide one from the fuzzers.
int64_t InternalErrorCount();

template <typename Work, typename Result = std::invoke_result_t<Work>>
auto Catching(Work work) -> std::conditional_t<std::is_void_v<Result>, absl::Status, absl::StatusOr<Result>> {
  try {
    if constexpr (std::is_void_v<Result>) {
      work();
      return absl::OkStatus();
    } else {
      return work();
    }
  } catch (const Refusal& refusal) {
    return refusal.status;
  } catch (const std::exception& error) {
    return StatusOf(error);
  }
}

// Names `place` in any refusal from `work`.
template <typename Work>
auto At(std::string_view place, Work work) {
  return OrRefuse(Within(place, Catching(work)));
}

}  // namespace onnx_resume
