#include "plugin/trainer/failed_check.h"

#include <algorithm>

#include "onnx_ext/lower/forward_part.h"
#include "onnx_ext/lower/lower.h"
#include "onnx_ext/run/build_model.h"
#include "plugin/trainer/session.h"

namespace onnx_resume {
namespace {

using Checks = std::span<const std::pair<Check, Value>>;

// The checks read only the first data inputs, which `batch` gives.
std::optional<std::string> FirstFailure(const TrainingStep& step, Checks checks, std::span<const Tensor> batch) {
  if (checks.empty()) return std::nullopt;
  Values outputs;
  for (const auto& [check, holds] : checks) outputs.push_back(step.builder->Distinct(holds));
  Values inputs(step.data.begin(), step.data.begin() + std::ssize(batch));
  std::vector<Tensor> tensors(batch.begin(), batch.end());
  const Values read = step.builder->LeavesOf(outputs);
  const auto add = [&](Value leaf, const Tensor& tensor) {
    if (!std::ranges::binary_search(read, leaf.id(), {}, &Value::id)) return;
    inputs.push_back(leaf);
    tensors.push_back(tensor);
  };
  for (const TrainingStep::State& state : step.state) add(state.now, state.saved);
  for (const auto& [leaf, tensor] : step.fixed) add(leaf, tensor);

  auto session = Session::Create(ModelOf(*step.builder, step.opsets, inputs, {}, outputs), 1);
  if (const auto results = Attempt([&] { return session->Run(tensors); }); results.ok()) {
    const auto failed = std::ranges::find(*results, 0, &Tensor::Item);
    return failed == results->end() ? std::nullopt : std::optional(checks[failed - results->begin()].first.message);
  }
  // Some of them lie behind the node that breaks.
  session.reset();
  if (checks.size() == 1) return std::nullopt;
  const auto early = FirstFailure(step, checks.first(checks.size() / 2), batch);
  return early ? early : FirstFailure(step, checks.subspan(checks.size() / 2), batch);
}

}  // namespace

std::optional<std::string> FailedCheck(const Model& model, std::span<const Tensor> batch, const LowerOptions& options) {
  const TrainingStep step = LowerStep(model, options);
  return FirstFailure(step, step.checks, batch);
}

void RequireValidInputs(const Model& model, const Run& run, std::span<const Tensor> inputs) {
  const auto is_of_inputs = [](const Check& check) { return check.name.starts_with(kInputCheck); };
  if (std::ranges::none_of(run.checks, is_of_inputs)) return;
  const auto without_gradients = [](const Node& node, const Values& operands) {
    return node.Is(kTrainingDomain, "Gradient") ? operands : Values();
  };
  TrainingStep step = LowerStep(WithoutUpdate(model, run), {.dropout = false, .intercept = without_gradients});
  std::erase_if(step.checks, [&](const auto& each) { return !is_of_inputs(each.first); });
  if (const auto message = FirstFailure(step, step.checks, inputs)) Refuse(Invalid(*message));
}

}  // namespace onnx_resume
