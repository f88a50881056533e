// The one way to fail: call Refuse with a status, whose code tells the kind and whose message gives the cause and the
// remedy. Formulas such as `a * b + c` could not return one from each operator. Only the C interface and the command
// turn failures into results, with Catching.
#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>

#include <exception>
#include <string_view>
#include <type_traits>
#include <utility>

namespace onnx_resume {

// The input is damaged.
template <typename... Parts>
absl::Status Corrupt(const Parts&... parts) {
  return absl::DataLossError(absl::StrCat(parts...));
}

// The input is whole, but wrong or not enough for what was asked.
template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// The input is right, but we cannot continue it exactly.
template <typename... Parts>
absl::Status Unsupported(const Parts&... parts) {
  return absl::UnimplementedError(absl::StrCat(parts...));
}

// JSON lacks a structure that its reader has taken for granted.
absl::Status Malformed(std::string_view cause);
bool IsMalformed(const absl::Status& status);

struct Refusal {
  absl::Status status;
};

[[noreturn]] inline void Refuse(absl::Status status) { throw Refusal{std::move(status)}; }

// Malformed for the JSON library's exceptions, a failure of the system for a lack of memory or a file's error, and an
// internal error for all else: an index out of range means that we have failed to check something.
absl::Status StatusOf(const std::exception& error);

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

inline const absl::Status& StatusOf(const absl::Status& status) { return status; }

template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Whether the input is to blame, and neither the system nor a bug of ours.
bool IsAboutInput(const absl::Status& status);

// For a caller that has another way to go if the input is refused. Any other failure passes on, so none is hidden.
template <typename Work>
auto Attempt(Work work) {
  auto result = Catching(work);
  if (!result.ok() && !IsAboutInput(StatusOf(result))) Refuse(StatusOf(result));
  return result;
}

// Passes on the refusal of an attempt.
inline void OrRefuse(absl::Status status) {
  if (!status.ok()) Refuse(std::move(status));
}

template <typename T>
T OrRefuse(absl::StatusOr<T> result) {
  OrRefuse(result.status());
  return *std::move(result);
}

absl::Status Within(std::string_view place, const absl::Status& status);

// Names `place` in any failure of `work`.
template <typename Work>
auto At(std::string_view place, Work work) {
  auto result = Catching(work);
  if (!result.ok()) Refuse(Within(place, StatusOf(result)));
  return OrRefuse(std::move(result));
}

// For work on JSON that our own code has written. If that is Malformed, it is our bug.
absl::Status BlameOurselves(const absl::Status& status);

}  // namespace onnx_resume
