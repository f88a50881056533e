// From a host's typed settings to ours.
#pragma once

#include "plugin/host/forms.h"
#include "plugin/include/onnx_resume.h"

namespace onnx_resume {

// Its groups have no parameters yet.
Optimizer OptimizerFrom(const OnnxResumeOptimizer& given);
Spec ConstraintFrom(const OnnxResumeSpec& given);
Capability CapabilityFrom(const OnnxResumeSpec& given);

}  // namespace onnx_resume
