#include "plugin/trainer/made_up_data.h"

#include <random>

#include "base/refusal.h"
#include "plugin/trainer/trainer.h"

namespace onnx_resume {
namespace {

// Images of any size must still be large enough for the model's windows.
constexpr std::array<int64_t, 3> kExtentsToTry = {8, 64, 224};

double LossOf(const Model& model, int64_t extent, bool dropout) {
  const auto trainer = Trainer::Create(model, {.dropout = dropout});
  const Trainer::StepResult result = trainer->Step(MadeUpData(trainer->data_inputs(), extent));
  return result.loss;
}

}  // namespace

std::vector<Tensor> MadeUpData(const std::vector<ValueInfo>& inputs, int64_t extent) {
  std::mt19937 random(1);
  std::vector<Tensor> data;
  for (const ValueInfo& input : inputs) {
    Shape shape = input.type.shape.value_or(Shape{});
    for (size_t axis = 0; axis < shape.size(); ++axis)
      shape[axis] = shape[axis] >= 0 ? shape[axis] : axis == 0 ? 3 : extent;
    std::vector<double> values(ElementCount(shape));
    for (double& value : values)
      value = IsFloat(input.type.dtype) ? static_cast<double>(random()) / std::mt19937::max() : random() % 4 != 0;
    data.push_back(Tensor::FromDoubles(input.type.dtype, shape, values));
  }
  return data;
}

Prediction Predict(Model model, const std::vector<Tensor>& inputs) {
  if (model.graph.outputs.empty()) Refuse(Invalid("the run has no forward graph"));
  const std::set<std::string> with_defaults = InputsWithDefaults(model);
  std::erase_if(model.graph.inputs, [&](const ValueInfo& input) { return with_defaults.contains(input.name); });
  const std::vector<ValueInfo> declared = model.graph.inputs;
  model.ir_version = std::clamp(model.ir_version, NewModel(kBaseOpset).ir_version, NewModel(kNewestOpset).ir_version);
  model.training.clear();
  model.metadata.clear();
  model.opsets.erase(kTrainingDomain);
  std::erase_if(model.functions, [](const Function& function) { return !IsGradientMarker(function.signature); });
  // Weights go in as inputs, so that their bytes never pass through a message.
  std::vector<Tensor> weights;
  for (const auto& [name, tensor] : std::exchange(model.graph.initializers, {})) {
    model.graph.inputs.push_back({name, {tensor.dtype(), tensor.shape()}});
    weights.push_back(tensor);
  }
  const auto session = Session::Create(model, 1);
  absl::Status failure;
  for (const int64_t extent : kExtentsToTry) {
    Prediction prediction{inputs.empty() ? MadeUpData(declared, extent) : inputs};
    std::vector<Tensor> all = prediction.inputs;
    all.insert(all.end(), weights.begin(), weights.end());
    const auto outputs = Attempt([&] { return session->Run(all); });
    if (failure = outputs.status(); !failure.ok()) continue;
    for (const Tensor& output : *outputs) prediction.outputs.push_back(output.Owned());
    return prediction;
  }
  Refuse(failure);
}

bool Losses::agree() const {
  return std::abs(second - first) <= 2e-5 * std::abs(first) + 1e-7 || (std::isnan(first) && std::isnan(second));
}

Losses LossesOnMadeUpData(const Model& first, const Model& second, bool dropout) {
  absl::StatusOr<double> own;
  for (const int64_t extent : kExtentsToTry) {
    if (own = Attempt([&] { return LossOf(first, extent, dropout); }); !own.ok()) continue;
    return Losses{*own, LossOf(second, extent, dropout)};
  }
  Refuse(Within("trying the model on made-up data", own.status()));
}

void RequireSameLoss(const Model& run, const Model& other, std::string_view other_name) {
  const Losses losses = LossesOnMadeUpData(run, other, /*dropout=*/false);
  if (losses.agree()) return;
  Refuse(Unsupported(other_name, " computes this model differently: on the same batch its loss is ", losses.second,
                     ", and the run's is ", losses.first,
                     ". Resume with `train`, or with onnx_resume.load(path).to_torch()."));
}

}  // namespace onnx_resume
