// A run that a host describes piece by piece. It borrows the host's tensors, and reads them only when asked for the
// run.
#pragma once

#include "converters/assemble/export_options.h"
#include "optimizers/run.h"

namespace onnx_resume {

// The key under which a host may list an optimizer's count beside its state.
inline constexpr std::string_view kCountKey = "count";

class HostRun {
 public:
  void AddParameter(const std::string& name, const Tensor& value);
  void SetLayout(const std::string& parameter, const std::string& layout);
  void SetChannelsFirst(bool channels_first) { channels_first_ = channels_first; }
  void SetConstraint(const std::string& parameter, const Spec& constraint);
  // `optimizer` is what --optimizer takes. Such groups share one optimizer.
  void AddGroup(const Json& optimizer, const Strings& parameters);
  // `members` has the parameters of each group. Whatever has no name gets one.
  void AddOptimizer(Optimizer optimizer, const std::vector<Strings>& members);
  void AddSlot(const std::string& parameter, const std::string& slot, const Tensor& value);
  // An empty `optimizer` is the first. Returns the tensor's name in the run.
  std::string AddState(const std::string& optimizer, const std::string& key, const Tensor& value);
  void SetStep(int64_t step);
  void SetLossScale(const LossScale& loss_scale);
  void SetGraph(std::variant<std::filesystem::path, Model> graph, Json loss);
  // Until the optimizers change.
  void RecordProof(const std::string& sentence) { run_.proved = {sentence}; }

  // In the feature maps that the host flattens.
  std::optional<bool> channels_first() const { return channels_first_; }
  bool has_graph() const { return !options_.graph.empty() || options_.graph_in_memory; }
  bool ListsCountOf(const Optimizer& optimizer) const { return counts_.contains(optimizer.name); }
  // Before the first update, the state that the host has left out is fresh.
  Run Present() const;
  Model Finish() const;

 private:
  size_t IndexOf(const std::string& parameter) const;
  void Enroll(Group& group, const Strings& parameters) const;

  Run run_{.source = {.framework = "host", .format = "C interface"}};
  std::map<std::string, size_t> index_of_;
  std::map<std::string, Tensor> counts_;  // By optimizer.
  ExportOptions options_;
  std::optional<bool> channels_first_;
};

}  // namespace onnx_resume
