// A run that a host describes piece by piece.
#pragma once

#include "converters/sources.h"

namespace onnx_resume {

class HostRun {
 public:
  void AddParameter(const std::string& name, const Tensor& value);
  // `optimizer` is what --optimizer takes.
  void AddGroup(const Json& optimizer, const Strings& parameters);
  void AddSlot(const std::string& parameter, const std::string& slot, const Tensor& value);
  void SetStep(int64_t step);
  void SetGraph(std::filesystem::path path, Json loss);

  Exported Finish() const;

 private:
  size_t IndexOf(const std::string& parameter) const;

  Run run_{.source = {.framework = "host", .format = "C interface"}};
  std::map<std::string, size_t> index_of_;
  std::filesystem::path graph_;
  Json loss_;
};

}  // namespace onnx_resume
