// A run's step up to its gradients, for a host to compare with its own model.
#pragma once

#include <memory>

#include "base/json.h"
#include "onnx_ext/lower/lower.h"
#include "plugin/trainer/session_chain.h"

namespace onnx_resume {

// It lowers the file as the trainer does, but takes its random numbers from the host, and changes no state.
// docs/c-interface.md has the options and the results.
class Probe {
 public:
  Probe(const Model& model, const Run& run, const Json& options, int threads);

  // `given` has the batch, the table "draws", and perhaps other values for some weights.
  // The tensors in `results` are views that last until the next call.
  Json Step(const std::vector<NamedTensor>& given, std::vector<NamedTensor>& results);

 private:
  std::unique_ptr<SessionChain> session_;
  std::vector<ValueInfo> data_inputs_;
  size_t model_input_count_ = 0;
  std::vector<NamedTensor> weights_;
  Strings result_names_;
  Strings check_messages_;
};

}  // namespace onnx_resume
