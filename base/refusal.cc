#include "base/refusal.h"

#include <absl/strings/cord.h>

#include <new>
#include <system_error>

#include "base/json.h"

namespace onnx_resume {
namespace {

constexpr std::string_view kMalformedCause = "onnx_resume/malformed";

absl::Status OurBug(std::string_view cause) {
  return absl::InternalError(
      absl::StrCat("internal error (", cause, "). This is a bug in onnx-resume; please report it with the input."));
}

}  // namespace

absl::Status Malformed(std::string_view cause) {
  absl::Status status = Corrupt("the content is malformed (", cause, ")");
  status.SetPayload(kMalformedCause, absl::Cord(cause));
  return status;
}

bool IsMalformed(const absl::Status& status) { return status.GetPayload(kMalformedCause).has_value(); }

absl::Status StatusOf(const std::exception& error) {
  if (dynamic_cast<const Json::exception*>(&error)) return Malformed(error.what());
  if (dynamic_cast<const std::bad_alloc*>(&error)) return absl::ResourceExhaustedError("out of memory");
  if (dynamic_cast<const std::system_error*>(&error)) return absl::UnavailableError(error.what());
  return OurBug(error.what());
}

bool IsAboutInput(const absl::Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsDataLoss(status) || absl::IsUnimplemented(status) ||
         absl::IsNotFound(status);
}

absl::Status Within(std::string_view place, const absl::Status& status) {
  if (status.message().starts_with(absl::StrCat(place, ": "))) return status;
  absl::Status placed(status.code(), absl::StrCat(place, ": ", status.message()));
  status.ForEachPayload([&](std::string_view key, const absl::Cord& value) { placed.SetPayload(key, value); });
  return placed;
}

absl::Status BlameOurselves(const absl::Status& status) {
  const auto cause = status.GetPayload(kMalformedCause);
  return cause ? OurBug(std::string(*cause)) : status;
}

}  // namespace onnx_resume
