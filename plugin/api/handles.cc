#include "plugin/api/handles.h"

#include <absl/base/no_destructor.h>

#include "base/text.h"
#include "onnx_ext/run/run_file.h"
#include "onnx_ext/run/trained.h"

namespace onnx_resume {
namespace {

// It outlasts its thread's other objects, since an atexit handler may still call.
thread_local absl::NoDestructor<std::string> last_error;

}  // namespace

OnnxResumeStatus Guarded(absl::FunctionRef<void()> work) {
  const absl::Status status = Catching([&] {
    const CallInProgress call;
    work();
  });
  if (status.ok()) return ONNX_RESUME_OK;
  *last_error = PrintableMessage(status.message());
  if (absl::IsInvalidArgument(status)) return ONNX_RESUME_INVALID;
  if (absl::IsCancelled(status)) return ONNX_RESUME_INTERRUPTED;
  return absl::IsDataLoss(status)        ? ONNX_RESUME_CORRUPT
         : absl::IsUnimplemented(status) ? ONNX_RESUME_UNSUPPORTED
         : absl::IsInternal(status)      ? ONNX_RESUME_INTERNAL
                                         : ONNX_RESUME_FAILED;
}

Json JsonOrNull(const char* text) { return text ? ParseJson(text) : Json(); }

Json NameOrJson(const char* text) {
  return TextAt(text).starts_with('{') || TextAt(text).starts_with('[') ? JsonOrNull(text) : Json(text);
}

bool WantsDropout(const Model& model, int dropout) {
  return dropout == ONNX_RESUME_DROPOUT_AS_BEFORE ? TrainsWithDropout(model) : dropout != 0;
}

void Give(Model model, OnnxResumeRun** handle) {
  OnnxResumeRun*& result = Required(handle);
  ValidateTraining(model);
  Run run = DescribeRun(model);
  result = new OnnxResumeRun{std::move(model), std::move(run)};
}

}  // namespace onnx_resume

extern "C" {

// The linker sends the destructors of our static objects here, so that a host's atexit handler still finds them.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
int __wrap___cxa_atexit(void (* /*destroy*/)(void*), void* /*object*/, void* /*library*/) { return 0; }

static_assert(ONNX_RESUME_ABI_VERSION == ONNX_RESUME_SONAME, "A new ABI needs a new major version.");
uint32_t onnx_resume_abi_version() { return ONNX_RESUME_ABI_VERSION; }
const char* onnx_resume_version() { return ONNX_RESUME_VERSION; }
const char* onnx_resume_last_error() { return onnx_resume::last_error->c_str(); }

}  // extern "C"
