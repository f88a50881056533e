// What the functions of the C interface share: handles, and the edge at which refusals become codes.
#pragma once

#include <map>
#include <mutex>
#include <span>

#include "base/platform/process.h"
#include "base/refusal.h"
#include "plugin/api/arguments.h"
#include "plugin/api/call.h"
#include "plugin/api/description.h"
#include "plugin/host/host_run.h"

struct OnnxResumeRun {
  onnx_resume::Model model;
  onnx_resume::Run run;
  std::optional<std::string> divergence = {};                          // Of the trainer that it was taken from.
  mutable std::unique_ptr<onnx_resume::Description> description = {};  // Once someone has asked.
  mutable std::mutex describing = {};
};

struct OnnxResumeBuilder {
  // The host's own memory, for a restore.
  struct Destination {
    DLTensor tensor;
    onnx_resume::Shape shape;
    onnx_resume::Ints strides;
  };

  onnx_resume::HostRun host;
  std::map<std::string, Destination> destinations = {};
  onnx_resume::Json mapping = onnx_resume::Json::object();
};

struct OnnxResumeAnswer {
  std::string text;
  std::vector<onnx_resume::NamedTensor> tensors = {};
  // A tensor with strides is gathered only when someone asks for it.
  std::map<size_t, std::pair<OnnxResumeTensor, onnx_resume::Ints>> lent = {};  // With its strides.
  std::mutex lending = {};
};

namespace onnx_resume {

OnnxResumeStatus Guarded(absl::FunctionRef<void()> work);

template <typename Handle>
void Free(Handle* handle) {
  Guarded([&] {
    // Its threads do not exist in a forked child, and at exit ONNX Runtime may be gone.
    if constexpr (requires { handle->process; }) {
      if (handle && (handle->process != platform::ProcessId() || IsExiting())) return;
    }
    delete handle;
  });
}

// JSON, or else a name.
Json NameOrJson(const char* text);
Json JsonOrNull(const char* text);

// What `dropout` means in the C interface.
bool WantsDropout(const Model& model, int dropout);

// Validates it first.
void Give(Model model, OnnxResumeRun** handle);

}  // namespace onnx_resume
