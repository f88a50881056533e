#include "onnx_ext/run/state.h"

#include <absl/strings/strip.h>

#include "base/bands.h"
#include "base/refusal.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/build_model.h"

namespace onnx_resume {
namespace {

absl::Status Misfit(const std::string& name, const Tensor& old, const Tensor& given) {
  return Invalid("'", name, "' is ", TypeText(old), " in the run, but was given as ", TypeText(given),
                 ". Keep its type and its shape.");
}

void CheckValues(const std::string& name, const Tensor& old, const Tensor& given) {
  if (MagnitudeOf(given).not_finite > 0 && MagnitudeOf(old).not_finite == 0)
    Refuse(Invalid("'", name, "' holds NaN or infinity, so the loop has diverged. Give an earlier state."));
  if (!IsFloat(given.dtype()) && given.shape().empty() && given.Item() < 0 && old.Item() >= 0)
    Refuse(Invalid("the counter '", name, "' is ", given.Item(), ". Give it as the step returned it."));
}

std::string WithoutValues(Model model) {
  model.metadata.clear();
  for (const auto& [name, tensor] : InitializersOf(model)) {
    model.metadata[name] = TypeText(*tensor);
    *tensor = Tensor::Scalar(DType::kFloat32, 0);
  }
  return SerializeModel(model);
}

}  // namespace

std::set<std::string> StateNames(const Model& model) {
  std::set<std::string> names;
  for (const Training& training : model.training) {
    for (const auto& [name, next] : training.update_binding) names.insert(name);
  }
  return names;
}

Model WithState(Model model, const std::vector<NamedTensor>& state) {
  const auto initializers = InitializersOf(model);
  for (const auto& [name, tensor] : state) {
    if (!initializers.contains(name))
      Refuse(
          Invalid("the run has no tensor '", name, "'. `onnx-resume inspect` lists its weights and optimizer state."));
    Tensor& old = *initializers.at(name);
    if (tensor.shape() != old.shape() || IsFloat(tensor.dtype()) != IsFloat(old.dtype()))
      Refuse(Misfit(name, old, tensor));
    old = tensor.Cast(old.dtype());
  }
  return model;
}

Model WithStepState(Model model, const std::vector<NamedTensor>& state) {
  const auto initializers = InitializersOf(model);
  const std::set<std::string> names = StateNames(model);
  std::set<std::string> missing = names;
  for (const auto& [key, tensor] : state) {
    const std::string name(initializers.contains(key) ? key : absl::StripPrefix(key, kNextPrefix));
    if ((key == kLossName || key.starts_with(kCheckPrefix)) && !initializers.contains(key)) continue;
    if (!initializers.contains(name)) {
      Refuse(Invalid("the run has no tensor '", key,
                     "'. Give the run that the step was lowered from, and save nothing but its state."));
    }
    Tensor& old = *initializers.at(name);
    if (tensor.shape() != old.shape() || tensor.dtype() != old.dtype()) Refuse(Misfit(name, old, tensor));
    if (names.contains(name)) {
      if (missing.erase(name) == 0)
        Refuse(Invalid("it has both '", name, "' and '", kNextPrefix, name, "'. Save only the later one."));
      CheckValues(name, old, tensor);
      old = tensor;
    } else if (GapBetween(old, tensor).unequal > 0) {
      Refuse(Invalid("'", name, "' has a different value than in the run, but no step changes it. Leave it out."));
    }
  }
  if (!missing.empty()) {
    Refuse(Invalid("it lacks '", *missing.begin(), "'",
                   missing.size() > 1 ? absl::StrCat(" and ", missing.size() - 1, " more") : "",
                   ". Save every state tensor of the step, including the optimizer state and the counters."));
  }
  return model;
}

Model WithOwnMemory(Model model) {
  std::vector<Tensor*> tensors;
  for (const auto& [name, tensor] : InitializersOf(model)) tensors.push_back(tensor);
  Tensor::OwnAll(tensors);
  return model;
}

bool HaveSameGraphs(Model a, Model b) {
  const std::string first = WithoutValues(std::move(a));
  const std::string second = WithoutValues(std::move(b));
  return first == second;
}

}  // namespace onnx_resume
