#include "converters/torch/optimizer/schedule_free.h"

#include <cmath>

#include "converters/containers/computed.h"

namespace onnx_resume::torch {
namespace {

// What the last update weighs in the mean.
double WeightOfUpdate(const Json& options) {
  return std::pow(options.at("k").get<double>(), options.at("r").get<double>()) *
         std::pow(std::max(options.at("lr_max").get<double>(), 0.0), options.at("weight_lr_power").get<double>());
}

}  // namespace

void TakeScheduleFreeState(StoredOptimizer& stored) {
  for (const Json& options : stored.groups) {
    if (!options.contains("weight_sum")) continue;
    if (!options.contains("scheduled_lr"))
      Refuse(Unsupported("schedulefree had a different update rule before version 1.3. Export the live optimizer."));
    const double weight = WeightOfUpdate(options);
    const Slots shared = {
        {"step", Tensor::Scalar(DType::kFloat64, options["k"])},
        {"largest_rate", Tensor::Scalar(DType::kFloat32, std::max(options["lr_max"].get<double>(), 0.0))},
        {"mean_count", Tensor::Scalar(DType::kFloat32, weight > 0 ? options["weight_sum"].get<double>() / weight : 0)}};
    for (const Json& id : options.at("params")) {
      Slots& own = stored.state[IdText(id)];
      if (!own.empty()) own.insert(shared.begin(), shared.end());
    }
  }
}

void LeaveEvalMode(const StoredOptimizer& stored, const std::string& id, Parameter& parameter) {
  for (const Json& options : stored.groups) {
    if (Member(options, "train_mode") != false) continue;
    if (std::ranges::none_of(options["params"], [&](const Json& each) { return IdText(each) == id; })) continue;
    const double momentum = options.contains("betas") ? options["betas"].at(0) : options.at("momentum");
    parameter.value = Blended(parameter.value, parameter.slots.at("z"), 1 - momentum);
  }
}

bool IsKeptInGroup(std::string_view slot) { return slot == "largest_rate" || slot == "mean_count"; }

void SetScheduleFreeState(const Run& run, const Group& group, Json& options) {
  options["train_mode"] = true;
  if (group.parameters.empty()) return;
  const Parameter& first = run.parameters[group.parameters[0]];
  options["k"] = run.optimizers.at(0).count - first.missed_updates;
  options["lr_max"] = first.slots.at("largest_rate").Item();
  options["weight_sum"] = first.slots.at("mean_count").Item() * WeightOfUpdate(options);
}

}  // namespace onnx_resume::torch
