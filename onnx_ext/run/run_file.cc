#include "onnx_ext/run/run_file.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <set>

#include "base/refusal.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/checksums.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/open_order.h"
#include "onnx_ext/run/state.h"
#include "optimizers/custom_rule.h"
#include "optimizers/update.h"

namespace onnx_resume {
namespace {

void ValidateBindings(const Training& training, const Model& joined) {
  const auto initializers = InitializersOf(joined);
  std::set<std::string> outputs;
  for (const ValueInfo& output : joined.graph.outputs) outputs.insert(output.name);
  std::set<std::string> bound;
  for (const auto& [key, value] : training.update_binding) {
    if (!initializers.contains(key))
      Refuse(Invalid("update_binding assigns to '", key, "', which is not an initializer"));
    if (!bound.insert(key).second) Refuse(Invalid("update_binding assigns to '", key, "' twice"));
    if (!outputs.contains(value))
      Refuse(Invalid("update_binding assigns '", value, "', which is not an output of the algorithm or the graph"));
  }
  if (bound.empty()) Refuse(Invalid("update_binding is empty, so a step would change nothing"));
}

void ValidateInitialization(const Training& training, const Model& joined) {
  const std::optional<Initialization> initialization = InitializationOf(training);
  if (!initialization) return;
  const auto initializers = InitializersOf(joined);
  for (const auto& [key, value] : initialization->binding) {
    if (!initializers.contains(key))
      Refuse(Invalid("initialization_binding assigns to '", key, "', which is not an initializer"));
    if (std::ranges::count(initialization->graph.outputs, value, &ValueInfo::name) == 0)
      Refuse(Invalid("initialization_binding assigns '", value, "', which is not an output of the initialization"));
  }
}

}  // namespace

void ValidateTraining(const Model& model) {
  if (model.training.empty()) {
    Refuse(Invalid(
        "the model has no training_info, so it is not a run. Make one from a checkpoint with `onnx-resume export`."));
  }
  const absl::Status status = Attempt([&] {
    std::map<std::string, int> uses;
    for (const Training& training : model.training) {
      for (const NamedTensor& initializer : training.algorithm.initializers) ++uses[initializer.name];
    }
    for (const Training& training : model.training) {
      Model joined = Concatenated(model, training);
      ValidateBindings(training, joined);
      ValidateInitialization(training, joined);
      for (const auto& [name, next] : training.update_binding) {
        if (uses[name] > 1) Refuse(Invalid("several algorithms have an initializer '", name, "'. Rename one."));
      }
      // An algorithm need not state the types of its outputs, and lowering finds any that no node makes.
      joined.graph.outputs.clear();
      RunChecker(std::move(joined));
    }
  });
  if (!status.ok())
    Refuse(Invalid(status.message(), "\nFix the program that wrote the file, or export the run again."));
}

Model LoadVerified(const std::filesystem::path& path) {
  Model model = ReadModel(path, /*copy_inline=*/true);
  At(path.string(), [&] {
    if (!model.training.empty()) ValidateTraining(model);
    VerifyChecksums(model);
  });
  return model;
}

Model LoadLazily(const std::filesystem::path& path) {
  Model model = ReadModel(path);
  At(path.string(), [&] {
    if (!model.training.empty()) ValidateTraining(model);
    VerifyLazily(model);
  });
  return model;
}

Run DescribeFile(const std::filesystem::path& path, const Model& model) {
  return At(path.string(), [&] {
    if (model.training.empty()) ValidateTraining(model);
    return DescribeRun(model);
  });
}

void RequireRulesSayAll(const Model& model, const Run& run) {
  constexpr const char* kRemedy = ", so only its graph says what a step does. Resume it with `train` or `lower`.";
  if (!model.metadata.contains(kManifestKey))
    Refuse(Unsupported("the file has no manifest. Give it one with onnx_resume_run_revise, without changes."));
  RequireSettledOrder(run);
  if (run.update_edited) Refuse(Unsupported("another program has edited the nodes of the run's update", kRemedy));
  bool has_more_state = false;
  for (const Optimizer& optimizer : run.optimizers) {
    has_more_state |= optimizer.state.size() > SharedStateOf(optimizer).size();
    for (const Group& group : optimizer.groups) {
      has_more_state |= !group.state.empty();
      for (const size_t index : group.parameters) {
        const Parameter& parameter = run.parameters[index];
        has_more_state |= parameter.slots.size() > SlotsOf(optimizer, group, parameter.value.shape()).size();
      }
    }
  }
  if (has_more_state) Refuse(Unsupported("the run has optimizer state that its optimizers do not use", kRemedy));
}

std::string SaveRun(const Model& model, const std::filesystem::path& path, std::function<void()> confirm) {
  WriteOptions options{.metadata = [&](const Checksums& checksums) { return SealedMetadata(model, checksums); },
                       .confirm = std::move(confirm)};
  const std::set<std::string> state = StateNames(model);
  for (const auto& [name, tensor] : InitializersOf(model)) {
    if (!state.contains(name)) options.frozen.insert(name);
  }
  return WriteModel(model, path, options);
}

}  // namespace onnx_resume
