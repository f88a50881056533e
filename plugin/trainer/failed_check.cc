#include "plugin/trainer/failed_check.h"

#include "onnx_ext/lower/lower.h"
#include "plugin/trainer/session.h"

namespace onnx_resume {

std::optional<std::string> FailedCheck(const Model& model, std::span<const Tensor> batch, bool dropout) {
  TrainingStep step = LowerStep(model, {.dropout = dropout});
  Values inputs = step.data;
  std::vector<Tensor> tensors(batch.begin(), batch.end());
  for (const TrainingStep::State& state : step.state) step.fixed.emplace_back(state.now, state.saved);
  for (const auto& [leaf, tensor] : step.fixed) {
    inputs.push_back(leaf);
    tensors.push_back(tensor);
  }
  // The checks are in the order of the forward pass, so those that can be computed come first.
  size_t passed = 0;
  for (size_t end = step.checks.size(); passed < end;) {
    const size_t tried = (passed + end + 1) / 2;
    Values outputs;
    for (size_t i = passed; i < tried; ++i) outputs.push_back(step.builder->Distinct(step.checks[i].second));
    std::unique_ptr<Session> session;
    const auto results = Attempt([&] {
      session = Session::Create(ModelOf(*step.builder, step.opsets, inputs, {}, outputs), 1);
      return session->Run(tensors);
    });
    if (!results.ok()) {
      end = tried - 1;
      continue;
    }
    for (const Tensor& holds : *results) {
      if (holds.Item() == 0) return step.checks[passed].first.message;
      ++passed;
    }
  }
  return std::nullopt;
}

}  // namespace onnx_resume
