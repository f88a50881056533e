// Errors as values, and handles that free themselves.
#pragma once

#include <onnx_resume.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <optional>
#include <string>
#include <utility>

namespace onnx_resume::inline v1 {

class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(OnnxResumeStatus code, std::string message) : code_(code), message_(std::move(message)) {}
  // Of the C call that has just returned `code`.
  static Status Of(OnnxResumeStatus code) { return {code, code == ONNX_RESUME_OK ? "" : onnx_resume_last_error()}; }

  bool ok() const { return code_ == ONNX_RESUME_OK; }
  explicit operator bool() const { return ok(); }
  OnnxResumeStatus code() const { return code_; }
  // The cause and the remedy.
  const std::string& message() const { return message_; }

  // For a program that has nothing better to do about a failure than to print it and end with status 1.
  void OrExit() const {
    if (ok()) return;
    std::fprintf(stderr, "onnx-resume: %s\n", message_.c_str());
    std::exit(1);
  }

 private:
  OnnxResumeStatus code_ = ONNX_RESUME_OK;
  std::string message_;
};

// A value, or why there is none. To take a value that is not there is OrExit().
template <typename T>
class [[nodiscard]] Result {
 public:
  // NOLINTBEGIN(google-explicit-constructor,bugprone-unchecked-optional-access)
  Result(T value) : value_(std::move(value)) {}
  Result(Status failure)
      : status_(failure.ok() ? Status(ONNX_RESUME_INTERNAL, "a result has no value.") : std::move(failure)) {}

  const T& operator*() const& { return status_.OrExit(), *value_; }
  T& operator*() & { return status_.OrExit(), *value_; }
  T operator*() && { return status_.OrExit(), *std::move(value_); }
  // NOLINTEND(google-explicit-constructor,bugprone-unchecked-optional-access)
  const T* operator->() const { return &**this; }
  T* operator->() { return &**this; }

  bool ok() const { return status_.ok(); }
  explicit operator bool() const { return ok(); }
  const Status& status() const { return status_; }

 private:
  Status status_;
  std::optional<T> value_;
};

namespace detail {

inline Status Invalid(std::string message) { return {ONNX_RESUME_INVALID, std::move(message)}; }

// What a C function gives through its last argument.
template <typename Handle, typename Make, typename... Arguments>
Result<std::shared_ptr<Handle>> Own(void (*free)(Handle*), Make make, Arguments... arguments) {
  Handle* handle = nullptr;
  if (Status status = Status::Of(make(arguments..., &handle)); !status) return status;
  return std::shared_ptr<Handle>(handle, free);
}

}  // namespace detail
}  // namespace onnx_resume::inline v1
