#include "plugin/trainer/evaluator.h"

#include <absl/strings/strip.h>

#include <numeric>

#include "base/platform/process.h"
#include "base/refusal.h"
#include "onnx_ext/lower/evaluation.h"
#include "plugin/trainer/executor.h"
#include "plugin/trainer/failed_check.h"

namespace onnx_resume {

Evaluator::Evaluator(const Model& model, const std::set<std::string>& fed, int threads, const Provider& provider)
    : fed_(fed) {
  auto [step, outputs] = LowerEvaluation(model, fed, provider.NeedsPortableStep());
  for (const Value input : step.data) data_inputs_.push_back(step.builder->InfoOf(input));
  model_input_count_ = step.model_input_count;
  for (const auto& [check, holds] : step.checks) check_messages_.push_back(check.message);
  const size_t first_accuracy = 1 + step.checks.size();
  for (size_t i = first_accuracy; i < outputs.size(); i += 2) {
    const bool is_sole = outputs.size() == first_accuracy + 2;
    metric_names_.push_back(is_sole ? "accuracy"
                                    : absl::StrCat("accuracy_", absl::StripPrefix(outputs[i].first, kCorrectPrefix)));
  }
  Values inputs = step.data;
  for (const TrainingStep::State& state : step.state) {
    inputs.push_back(state.now);
    state_names_.push_back(state.name);
  }
  const std::vector<Tensor> fixed = MoveFixedToInputs(step, inputs);
  session_ = SessionOn(provider, ModelOf(step, inputs, outputs), threads);
  for (const Tensor& tensor : fixed) fixed_.push_back(session_->Upload(tensor.Owned()));
}

Dataset Evaluator::Open(const DataFiles& files, int64_t batch_size) const {
  return Dataset::Open(files, data_inputs_, model_input_count_, batch_size);
}

std::vector<double> Evaluator::Compute(const Model& model, const std::vector<Tensor>& batch,
                                       std::span<const Session::Held> weights) {
  std::vector<Session::Held> inputs;
  for (const Tensor& array : batch) inputs.push_back(session_->Lend(array));
  inputs.insert(inputs.end(), weights.begin(), weights.end());
  const auto outputs = Attempt([&] { return session_->RunHeld(inputs); });
  if (const auto message = outputs.ok() ? std::nullopt : FailedCheck(model, batch, {.dropout = false, .fed = fed_}))
    Refuse(Invalid(*message));
  std::vector<double> numbers;
  for (const Session::Held& output : OrRefuse(outputs)) numbers.push_back(session_->Download(output).Item());
  for (size_t i = 0; i < check_messages_.size(); ++i) {
    if (numbers[1 + i] == 0) Refuse(Invalid(check_messages_[i]));
  }
  numbers.erase(numbers.begin() + 1, numbers.begin() + 1 + std::ssize(check_messages_));
  return numbers;
}

Evaluator::Metrics Evaluator::Evaluate(const Model& model, const Dataset& data, int64_t batch_size) {
  const auto initializers = InitializersOf(model);
  std::vector<Session::Held> weights;
  for (const std::string& name : state_names_) weights.push_back(session_->Upload(*initializers.at(name)));
  weights.insert(weights.end(), fixed_.begin(), fixed_.end());

  // For each metric, a sum and what it is divided by.
  std::vector<double> totals(2 * metric_names_.size());
  for (int64_t first = 0; first < data.rows();) {
    if (platform::StopSignal() != 0) Refuse(absl::CancelledError("a signal has interrupted the call."));
    const int64_t left = data.rows() - first;
    // A graph that was captured in training may not take a single row.
    Ints rows(left == batch_size + 1 && batch_size > 1 && data.takes_any_batch_size() ? left
                                                                                      : std::min(left, batch_size));
    std::iota(rows.begin(), rows.end(), first);
    const std::vector<double> numbers = At(absl::StrCat("rows ", rows[0], " to ", rows.back()),
                                           [&] { return Compute(model, data.Batch(rows), weights); });
    first += std::ssize(rows);
    // The mean over no labels is NaN.
    if (numbers.size() == 3 && numbers[2] == 0 && std::isnan(numbers[0])) continue;
    totals[0] += numbers[0] * static_cast<double>(rows.size());
    totals[1] += static_cast<double>(rows.size());
    for (size_t i = 1; i < numbers.size(); ++i) totals[1 + i] += numbers[i];
  }
  Metrics metrics;
  for (size_t i = 0; i < metric_names_.size(); ++i)
    metrics.emplace_back(metric_names_[i], totals[2 * i] / totals[2 * i + 1]);
  return metrics;
}

Json MetricsAsJson(const Evaluator::Metrics& metrics) {
  Json json = Json::object();
  for (const auto& [name, value] : metrics) json[name] = value;
  return json;
}

}  // namespace onnx_resume
