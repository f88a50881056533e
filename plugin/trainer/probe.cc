#include "plugin/trainer/probe.h"

#include <random>

#include "optimizers/support/status.h"
#include "plugin/trainer/trainer.h"

namespace onnx_resume {
namespace {

absl::StatusOr<double> LossOf(const Model& model, int64_t extent) {
  ASSIGN_OR_RETURN(const auto trainer, Trainer::Create(model, {.dropout = false}));
  ASSIGN_OR_RETURN(const Trainer::StepResult result, trainer->Step(MadeUpData(trainer->data_inputs(), extent)));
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

absl::Status RequireSameLoss(const Model& run, const Model& other, std::string_view other_name) {
  absl::StatusOr<double> own;
  // Images of any size must still be large enough for the model's windows.
  for (const int64_t extent : {8, 64, 224}) {
    if (own = LossOf(run, extent); !own.ok()) continue;
    ASSIGN_OR_RETURN(const double theirs, LossOf(other, extent));
    if (std::abs(theirs - *own) <= 2e-5 * std::abs(*own) + 1e-7 || (std::isnan(theirs) && std::isnan(*own)))
      return absl::OkStatus();
    return Unsupported(other_name, " computes this model in another way: on the same batch its loss is ", theirs,
                       ", and the run's is ", *own,
                       ". Continue with `train`, or with onnx_resume.load(path).to_torch().");
  }
  return Within("trying the model on made-up data", own.status());
}

}  // namespace onnx_resume
