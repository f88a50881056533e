#include "plugin/trainer/executor.h"

#include <algorithm>

#include "base/refusal.h"
#include "onnx_ext/expansion/importer.h"
#include "onnx_ext/lower/portable.h"
#include "onnx_ext/lower/portable_passes.h"
#include "onnx_ext/run/run_file.h"

namespace onnx_resume {

AccumulatingStep LowerInParts(const Model& model, LowerOptions options) {
  options.in_parts = true;
  AccumulatingStep lowered{LowerStep(model, options)};
  const TrainingStep& step = lowered.step;
  if (!step.loss) Refuse(Invalid("a run without a graph takes the gradients of a whole update. Add them up first."));
  for (const Value sum : step.gradients) lowered.first_sums.push_back(Tensor::Filled(sum.dtype(), sum.shape(), 0));
  std::set<std::string> untrained;
  for (const NamedTensor& initializer : model.graph.initializers) untrained.insert(initializer.name);
  const Run run = DescribeRun(model);
  for (const size_t index : TrainedParameters(run)) untrained.erase(run.parameters[index].name);
  for (size_t i = 0; i < step.state.size(); ++i) {
    if (untrained.contains(step.state[i].name)) lowered.statistics.push_back(i);
  }
  return lowered;
}

std::optional<DynamicScale> DynamicScaleOf(const TrainingStep& step) {
  const auto position = [&](std::string_view name) {
    return static_cast<size_t>(std::ranges::find(step.state, name, &TrainingStep::State::name) - step.state.begin());
  };
  const DynamicScale found{position(kLossScaleName), position(kGoodStepsName)};
  return std::max(found.scale, found.good_steps) < step.state.size() ? std::optional(found) : std::nullopt;
}

std::unique_ptr<Session> SessionOn(const Provider& provider, Model lowered, int threads) {
  if (provider.NeedsPortableStep()) lowered = Portable(std::move(lowered));
  if (provider.ShortName().starts_with("openvino"))
    lowered = Rebuilt(lowered, /*dropout=*/true,
                      [](Importer& importer) { importer.Intercept(portable::WithVectorsForScalars); });
  std::unique_ptr<Session> session = Session::Create(lowered, threads, provider);
  const Placement& placement = session->placement();
  int64_t taken = placement.nodes;
  for (const auto& [op, count] : placement.left_on_cpu) taken -= count;
  if (taken == 0 && !provider.IsDefault())
    Refuse(Unsupported(placement.provider,
                       " takes none of the step's nodes, so all would run on the CPU. Use another provider."));
  return session;
}

std::vector<Tensor> MoveFixedToInputs(TrainingStep& step, Values& inputs) {
  constexpr int64_t kLargestInModel = 1024;
  std::vector<Tensor> moved;
  std::erase_if(step.fixed, [&](const auto& fixed) {
    if (fixed.second.count() <= kLargestInModel) return false;
    inputs.push_back(fixed.first);
    moved.push_back(fixed.second);
    return true;
  });
  return moved;
}

}  // namespace onnx_resume
