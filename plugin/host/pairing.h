#pragma once

#include "converters/matching/counterparts.h"
#include "plugin/host/host_run.h"

namespace onnx_resume {

// For each of the weights in `own`, which is the host's present run, the one in `run` that it is.
std::vector<Counterpart> PairWithHost(const Model& model, const Run& run, const HostRun& host, const Run& own,
                                      const Json& mapping);

}  // namespace onnx_resume
