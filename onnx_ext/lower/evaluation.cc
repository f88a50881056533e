#include "onnx_ext/lower/evaluation.h"

#include <algorithm>

#include "base/refusal.h"
#include "onnx_ext/graph/ops.h"
#include "onnx_ext/lower/accuracy.h"
#include "onnx_ext/lower/forward_part.h"
#include "onnx_ext/lower/step_model.h"
#include "onnx_ext/run/build_model.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/run_file.h"
#include "optimizers/update.h"

namespace onnx_resume {
namespace {

// The model was built twice by the same code. From the outputs back to the first layer that differs, each value of
// the training pass has its twin in the inference model.
absl::flat_hash_map<int, Value> Twins(const TrainingStep& step, Values& paired) {
  const GraphBuilder& builder = *step.builder;
  absl::flat_hash_map<int, Value> twins;
  std::deque<std::pair<Value, Value>> pending;
  for (size_t i = 0; i < step.outputs.size(); ++i) pending.emplace_back(step.predictions[i], step.outputs[i]);
  for (; !pending.empty(); pending.pop_front()) {
    const auto [trained, inferred] = pending.front();
    if (!trained || !inferred || trained.Is(inferred) || builder.ProducerOf(trained) < 0 ||
        builder.ConstantOf(trained) || !twins.emplace(trained.id(), inferred).second)
      continue;
    paired.push_back(trained);
    const BuiltNode& own = builder.node(builder.ProducerOf(trained));
    const BuiltNode* twin = MadeBy(inferred, own.op);
    for (size_t i = 0; twin && twin->in.size() == own.in.size() && !own.body && i < own.in.size(); ++i)
      pending.emplace_back(own.in[i], twin->in[i]);
  }
  return twins;
}

// It would then depend on how the rows are batched.
void RefuseBatchStatistics(const Model& model, const TrainingStep& step) {
  const GraphBuilder& builder = *step.builder;
  std::vector<int> own;
  std::ranges::set_difference(builder.Ancestors({step.loss}), builder.Ancestors(step.outputs), std::back_inserter(own));
  std::erase_if(
      own, [&](int index) { return builder.node(index).op != "ReduceMean" && builder.node(index).op != "ReduceSum"; });
  for (const TrainingStep::State& state : own.empty() ? std::span<const TrainingStep::State>() : step.state) {
    if (state.next.Is(state.now) || !model.metadata.contains(kManifestKey)) continue;
    if (std::ranges::none_of(builder.Ancestors({state.next}),
                             [&](int index) { return std::ranges::binary_search(own, index); }))
      continue;
    Refuse(Unsupported("the loss reads a layer behind '", state.name,
                       "' that the inference model does not give, so it cannot be evaluated with the running "
                       "statistics. Evaluate in your framework, or make that layer an output."));
  }
}

}  // namespace

EvaluationStep LowerEvaluation(const Model& model, const std::set<std::string>& fed, bool checks_integers) {
  const bool has_graph = !model.graph.outputs.empty();
  const Model forward =
      has_graph && model.metadata.contains(kManifestKey) ? WithoutUpdate(model, DescribeRun(model)) : model;
  EvaluationStep evaluation{
      LowerStep(forward, {.dropout = false, .obeys_checks = true, .fed = fed, .checks_integers = checks_integers})};
  auto& [step, outputs] = evaluation;
  if (!step.loss)
    Refuse(Invalid("the run has no forward graph, so there is no loss to evaluate. Export it with its graph."));
  GraphBuilder& builder = *step.builder;
  outputs = {{kLossName, step.loss}};
  std::erase_if(step.checks, [](const auto& each) { return each.first.name == kScheduleCheck; });
  for (const auto& [check, holds] : step.checks) outputs.emplace_back(kCheckPrefix + check.name, holds);
  for (const auto& [labels, accuracy] : AccuraciesIn(step.loss, step.data))
    outputs.insert(outputs.end(),
                   {{kCorrectPrefix + labels, accuracy.correct}, {kCountedPrefix + labels, accuracy.counted}});

  Values results;
  for (const auto& [name, value] : outputs) results.push_back(value);
  Values paired;
  absl::flat_hash_map<int, Value> replaced = Twins(step, paired);
  builder.Replay(builder.Ancestors(results, paired), replaced);
  for (size_t i = 0; i < results.size(); ++i) {
    if (!replaced.contains(results[i].id())) continue;
    const TensorType type = builder.TypeOf(results[i]);
    builder.SetType(outputs[i].second = results[i] = replaced[results[i].id()], type);
  }
  step.loss = results[0];
  for (size_t i = 0; i < step.checks.size(); ++i) step.checks[i].second = results[1 + i];
  RefuseBatchStatistics(model, step);

  const auto is_unread = [read = builder.LeavesOf(results)](Value leaf) {
    return !std::ranges::binary_search(read, leaf.id(), {}, &Value::id);
  };
  std::erase_if(step.state, [&](const TrainingStep::State& state) { return is_unread(state.now); });
  std::erase_if(step.fixed, [&](const auto& fixed) { return is_unread(fixed.first); });
  return evaluation;
}

Model EvaluationModel(EvaluationStep& evaluation) {
  Values inputs = evaluation.step.data;
  for (const TrainingStep::State& state : evaluation.step.state) inputs.push_back(state.now);
  Model model = ModelOf(evaluation.step, inputs, evaluation.outputs);
  model.graph.name = "evaluation";
  DescribeBatchAndChecks(evaluation.step, model);
  return model;
}

}  // namespace onnx_resume
