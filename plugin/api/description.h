// A run's contents as the C interface lists them.
#pragma once

#include <memory>

#include "onnx_ext/model.h"
#include "optimizers/run.h"
#include "plugin/include/onnx_resume.h"

namespace onnx_resume {

// It owns all that its structs point to.
class Description {
 public:
  Description(const Model& model, const Run& run);

  const OnnxResumeDescription& root() const { return root_; }

 private:
  template <typename T>
  const T& Keep(T value);
  template <typename Range, typename Convert>
  auto KeepEach(const Range& range, Convert convert);

  OnnxResumeSpec Listed(const Spec& spec);
  OnnxResumeScheduled Listed(const Scheduled& scheduled);
  OnnxResumeTensorInfo Listed(const ValueInfo& info);
  const OnnxResumeTensorInfo* Listed(const StateTensors& state);
  OnnxResumeGroup Listed(const Group& group, const Run& run);

  std::vector<std::shared_ptr<const void>> kept_;
  OnnxResumeDescription root_ = {};
};

// As onnx_resume_run_value.
double ValueAhead(const Run& run, const std::string& group, const std::string& setting, int64_t ahead);

}  // namespace onnx_resume
