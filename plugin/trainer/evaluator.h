#pragma once

#include "base/json.h"
#include "plugin/trainer/dataset.h"
#include "plugin/trainer/session.h"

namespace onnx_resume {

// Computes a run's loss and accuracy on held-out data, as onnx_ext/lower/evaluation.h defines them.
class Evaluator {
 public:
  using Metrics = std::vector<std::pair<std::string, double>>;

  // Any provider but the default one must be Completed. `fed` is as for a trainer.
  Evaluator(const Model& model, const std::set<std::string>& fed, int threads, const Provider& provider);

  // "loss", and then "accuracy", or "accuracy_<labels>" if there are several.
  const Strings& metric_names() const { return metric_names_; }
  const Placement& placement() const { return session_->placement(); }
  Dataset Open(const DataFiles& files, int64_t batch_size) const;

  // With the state of `model`, which has the same graphs. Each batch's loss counts by its rows.
  Metrics Evaluate(const Model& model, const Dataset& data, int64_t batch_size);

 private:
  std::vector<double> Compute(const Model& model, const std::vector<Tensor>& batch,
                              std::span<const Session::Held> weights);

  std::set<std::string> fed_;
  std::vector<ValueInfo> data_inputs_;
  size_t model_input_count_;
  Strings state_names_;
  Strings check_messages_;
  Strings metric_names_ = {"loss"};
  std::unique_ptr<Session> session_;
  std::vector<Session::Held> fixed_;
};

Json MetricsAsJson(const Evaluator::Metrics& metrics);

}  // namespace onnx_resume
