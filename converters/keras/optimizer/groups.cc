#include "converters/keras/optimizer/groups.h"

#include <algorithm>
#include <regex>

#include "base/platform/system.h"
#include "converters/keras/optimizer/classes.h"
#include "optimizers/schedules.h"

namespace onnx_resume::keras {
namespace {

bool Matches(const std::vector<std::string>& patterns, const std::string& name, bool whole = false) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    try {
      const std::regex expression(pattern);
      return whole ? name == pattern || std::regex_match(name, expression) : std::regex_search(name, expression);
    } catch (const std::regex_error&) {
      Refuse(Unsupported("the pattern '", pattern,
                         "' uses syntax that only Python has. Give a simpler one with --optimizer FILE.json."));
    }
  });
}

std::optional<size_t> OptimizerOf(const OptimizerSetup& setup, const std::string& name, const std::string& path) {
  using Routing = OptimizerSetup::Routing;
  std::optional<size_t> found;
  for (size_t i = 0; i < setup.optimizers.size(); ++i) {
    const std::vector<std::string>& members = setup.optimizers[i].members;
    if (setup.routing == Routing::kByName ? std::ranges::count(members, name) == 0
                                          : !Matches(members, path, /*whole=*/true))
      continue;
    if (found)
      Refuse(Unsupported("the weight ", name,
                         " belongs to two optimizers of the MultiOptimizer. Give each weight to one."));
    found = i;
  }
  return found || setup.routing == Routing::kByName ? found : setup.default_optimizer;
}

// How TensorFlow's sparse kernels differ from the dense rule. Absent where they do not.
std::optional<SparseRows> SparseBehaviour(const KerasOptimizer& optimizer, const Group& group, const Dialect& dialect) {
  const std::string& rule = group.rule.kind;
  const std::string first_step = optimizer.steps.empty() ? "" : optimizer.steps[0].kind;
  if (optimizer.generation == Generation::kStandalone || !dialect.on_tensorflow() || first_step == "accumulate")
    return std::nullopt;
  SparseRows rows;
  if (optimizer.generation == Generation::kKeras3) {
    // Scaling by the global norm makes the gradient dense.
    const bool squares = rule != "sgd" && rule != "momentum" && rule != "lion" && rule != "muon";
    rows.square_before_sum = squares && first_step != "clip_global_norm";
  } else if (optimizer.generation == Generation::kLegacy) {
    rows.freeze_slots = rule == "momentum" || rule == "adadelta" || rule == "adamax" || rule == "ftrl" ||
                        (rule == "rmsprop" && group.rule.Has("momentum"));
    rows.freeze_weights = rows.freeze_slots || rule == "nadam" || rule == "radam";
    rows.freeze_decay = group.decay.has_value();
  }
  // Clipping sees each lookup's row by itself.
  return rows != SparseRows{} || first_step.starts_with("clip") ? std::optional(rows) : std::nullopt;
}

// The torch backend shows in the optimizer's class, and JAX compiles its step unless it is told not to.
void AskForBackend(const Dialect& dialect, Run& run) {
  if (dialect.compiled == false) return run.Conclude("The step was not compiled, so the backend was tensorflow.");
  run.Ask({"With this optimizer and model, the backends train differently. Was the backend other than tensorflow?",
           "keras-backend",
           {"tensorflow|jax|torch"},
           dialect.compiled ? "" : "The backend was tensorflow."});
}

}  // namespace

void AssignGroups(const OptimizerSetup& setup, const std::vector<std::string>& no_decay, const Run& run,
                  std::vector<TrainedWeight>& weights) {
  std::set<std::string> used_globs;
  std::vector<TrainedWeight> assigned;
  for (TrainedWeight& weight : weights) {
    const Parameter& parameter = run.parameters[weight.parameter];
    const std::string name = weight.stored_name.empty() ? weight.path + ":0" : weight.stored_name;
    const std::optional<size_t> index = OptimizerOf(setup, name, weight.path);
    if (!index) continue;
    const KerasOptimizer& optimizer = setup.optimizers[weight.optimizer = *index];
    const bool other = parameter.value.shape().size() != 2 || Matches(optimizer.in_other_group, weight.path);
    Group& group = weight.group = other ? optimizer.other_group.value_or(optimizer.group) : optimizer.group;

    bool decays = !Matches(optimizer.without_decay, name);
    for (const std::string& glob : no_decay) {
      if (!platform::MatchesGlob(glob, parameter.name)) continue;
      used_globs.insert(glob);
      decays = false;
    }
    // Addons' SGDW without momentum takes a path for embeddings that has no decay.
    if (optimizer.type->addons && group.rule.kind == "sgd" && weight.use == Use::kLookupOnly) decays = false;
    if (!decays) {
      group.decay.reset();
      group.rule.settings.erase("weight_decay");
    }
    if (Matches(optimizer.without_trust_ratio, name)) group.rule.settings["trust_ratio"] = false;
    assigned.push_back(std::move(weight));
  }
  for (const std::string& glob : no_decay) {
    if (!used_globs.contains(glob))
      Refuse(Invalid("--no-decay '", glob, "' matches no trained weight. `onnx-resume inspect` lists their names."));
  }
  weights = std::move(assigned);
}

void AddOptimizers(const OptimizerSetup& setup, const Dialect& dialect, const std::vector<TrainedWeight>& weights,
                   Run& run) {
  run.loss_scale = setup.loss_scale;
  run.optimizers.clear();
  for (size_t i = 0; i < setup.optimizers.size(); ++i) {
    run.optimizers.push_back(
        {setup.optimizers.size() == 1 ? "optimizer" : absl::StrCat("optimizer_", i), 0, setup.optimizers[i].steps});
  }
  for (const TrainedWeight& weight : weights) {
    Parameter& parameter = run.parameters[weight.parameter];
    if (weight.use == Use::kUnused) {
      run.Conclude("The loss does not depend on " + parameter.name + ". As in Keras, it is not updated.");
      continue;
    }
    const KerasOptimizer& source = setup.optimizers[weight.optimizer];
    std::vector<Group>& groups = run.optimizers[weight.optimizer].groups;
    auto group = std::ranges::find_if(groups, [&](const Group& other) {
      return other.rule == weight.group.rule && other.decay == weight.group.decay;
    });
    if (group == groups.end()) {
      group = groups.insert(group, weight.group);
      group->name = run.optimizers[weight.optimizer].name +
                    (groups.size() == 1 ? "" : absl::StrCat("/group_", groups.size() - 1));
      if (dialect.backend != "torch" && dialect.compiled.value_or(dialect.backend == "jax"))
        group->rate = UnderXla(group->rate);
    }
    group->parameters.push_back(weight.parameter);
    if (weight.use == Use::kLookupOnly) parameter.sparse_rows = SparseBehaviour(source, *group, dialect);
    if (source.generation == Generation::kKeras3 && dialect.backend.empty() &&
        (parameter.sparse_rows || group->rule.Has("x_from"))) {
      AskForBackend(dialect, run);
    }
  }
}

}  // namespace onnx_resume::keras
