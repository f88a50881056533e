#pragma once

#include "plugin/host/host_run.h"

namespace onnx_resume {

struct HostState {
  int64_t step = 0;
  std::vector<NamedTensor> tensors = {};  // Under the host's names, and in its layouts and forms.
};

// The state with which the host goes on as the run would, or a refusal that says how the two differ.
// `mapping` goes from the run's weights or layers to the host's.
HostState StateForHost(const Model& file, const HostRun& host, const Json& mapping);

}  // namespace onnx_resume
