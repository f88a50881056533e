#include "onnx_ext/lower/step_model.h"

#include <algorithm>
#include <cfloat>

#include "base/bands.h"
#include "onnx_ext/graph/ops.h"
#include "onnx_ext/lower/fixed_shapes.h"
#include "onnx_ext/run/build_model.h"

namespace onnx_resume {
namespace {

constexpr const char* kBatchKey = "onnx_resume.batch";
constexpr const char* kTakesNaNKey = "onnx_resume.takes_nan";

Model WithAllChecks(TrainingStep& step) {
  Values inputs = step.data;
  NamedValues outputs;
  if (step.loss) outputs.emplace_back(kLossName, step.loss);
  for (const auto& [check, holds] : step.checks) outputs.emplace_back(kCheckPrefix + check.name, holds);
  for (const TrainingStep::State& state : step.state) {
    inputs.push_back(state.now);
    outputs.emplace_back(kNextPrefix + state.name, state.next);
  }
  Model model = ModelOf(step, inputs, outputs);
  auto next = model.graph.outputs.end() - std::ssize(step.state);
  for (const TrainingStep::State& state : step.state) {
    next->type = step.builder->TypeOf(state.now);
    next++->axis_names.clear();
  }
  DescribeBatchAndChecks(step, model);
  return model;
}

}  // namespace

Value Witness(Value x) {
  // So that the sum of many stays finite too.
  constexpr double kShare = 0x1p-20;
  if (BuilderOf(x).TypeOf(x).shape) return Sum(ToFloat(x)) * kShare;
  const Value sum = Emit("ReduceSum", {ToFloat(x)}, {{"keepdims", int64_t{0}}});
  BuilderOf(x).SetType(sum, {DType::kFloat32, Shape{}});
  return sum * kShare;
}

bool MustStayFinite(const TrainingStep::State& state) {
  return IsFloat(state.saved.dtype()) && state.saved.count() > 0 && MagnitudeOf(state.saved).not_finite == 0;
}

Model StepModel(TrainingStep& step) {
  std::erase_if(step.checks, [](const auto& each) { return each.first.name.starts_with(kBatchCheck); });
  return WithAllChecks(step);
}

Model GuardedStepModel(TrainingStep& step) {
  GraphBuilder& builder = *step.builder;
  Value witness = step.loss && !step.takes_nan ? Witness(step.loss) : builder.Constant(0, DType::kFloat32);
  for (const TrainingStep::State& state : step.state) {
    if (MustStayFinite(state)) witness = witness + Witness(state.next);
  }
  step.checks.emplace_back(
      Check{"all_finite",
            "the loss or the update is not finite. Check the data for NaN and infinity, or lower the learning rate."},
      And(Less(witness, FLT_MAX), Less(-FLT_MAX, witness)));
  Value all_hold = builder.Constant(1, DType::kBool);
  for (const auto& [check, holds] : step.checks) all_hold = And(all_hold, holds);
  for (TrainingStep::State& state : step.state) {
    if (!state.next.Is(state.now)) state.next = Select(all_hold, state.next, state.now);
  }
  return WithAllChecks(step);
}

void DescribeBatchAndChecks(const TrainingStep& step, Model& model) {
  for (const auto& [check, holds] : step.checks) model.metadata[kCheckPrefix + check.name] = check.message;
  if (step.takes_nan) model.metadata[kTakesNaNKey] = "true";
  Json arrays = Json::array();
  for (const Value input : std::span(step.data).first(step.required_count)) {
    const auto [name, type, axis_names, rest] = step.builder->InfoOf(input);
    Json& array = arrays.emplace_back(Json{{"name", name}, {"type", NameOf(type.dtype)}});
    if (std::string alias = AliasOf(arrays.size() - 1, step.required_count, step.model_input_count); !alias.empty())
      array["alias"] = alias;
    if (type.shape) array["shape"] = Json::array();
    for (const int64_t extent : type.shape.value_or(Shape{})) array["shape"].push_back(std::max<int64_t>(extent, -1));
  }
  model.metadata[kBatchKey] = DumpJson(arrays);
}

}  // namespace onnx_resume
