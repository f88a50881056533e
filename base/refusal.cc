#include "base/refusal.h"

#include <atomic>
#include <functional>
#include <new>
#include <optional>
#include <stdexcept>
#include <system_error>
#include <variant>

namespace onnx_resume {
namespace {

std::atomic<int64_t> internal_errors = 0;

template <typename... Kinds>
bool IsAnyOf(const std::exception& error) {
  return (dynamic_cast<const Kinds*>(&error) || ...);
}

}  // namespace

absl::Status StatusOf(const std::exception& error) {
  if (IsAnyOf<std::logic_error, std::bad_optional_access, std::bad_variant_access, std::bad_function_call,
              absl::BadStatusOrAccess>(error)) {
    ++internal_errors;
    return absl::InternalError(absl::StrCat("internal error (", error.what(),
                                            "). This is a bug in onnx-resume; please report it with the input."));
  }
  if (IsAnyOf<std::bad_alloc>(error)) return absl::ResourceExhaustedError("out of memory");
  if (IsAnyOf<std::system_error>(error)) return absl::UnavailableError(error.what());
  return Malformed(error.what());
}

int64_t InternalErrorCount() { return internal_errors; }

}  // namespace onnx_resume
