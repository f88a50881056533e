// Errors are absl::Status. The code tells the kind, and the message gives the cause and the remedy.
#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>

#include <string_view>
#include <utility>

#define ONNX_RESUME_JOIN_(a, b) a##b
#define ONNX_RESUME_JOIN(a, b) ONNX_RESUME_JOIN_(a, b)

#define RETURN_IF_ERROR(expression)                                            \
  do {                                                                         \
    if (absl::Status failure_ = (expression); !failure_.ok()) return failure_; \
  } while (false)

// NOLINTBEGIN(bugprone-macro-parentheses): the target may be a declaration.
#define ASSIGN_OR_RETURN(target, expression)                                                          \
  auto ONNX_RESUME_JOIN(result_, __LINE__) = (expression);                                            \
  if (!ONNX_RESUME_JOIN(result_, __LINE__).ok()) return ONNX_RESUME_JOIN(result_, __LINE__).status(); \
  target = *std::move(ONNX_RESUME_JOIN(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace onnx_resume {

// The input is damaged.
template <typename... Parts>
absl::Status Corrupt(const Parts&... parts) {
  return absl::DataLossError(absl::StrCat(parts...));
}

inline absl::Status Malformed(std::string_view cause) { return Corrupt("the content is malformed (", cause, ")"); }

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

inline absl::Status Within(std::string_view place, const absl::Status& status) {
  return status.ok() ? status : absl::Status(status.code(), absl::StrCat(place, ": ", status.message()));
}

template <typename T>
absl::StatusOr<T> Within(std::string_view place, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return Within(place, result.status());
}

}  // namespace onnx_resume
