#include "converters/revise.h"

#include <algorithm>

#include "converters/assemble/objective.h"
#include "converters/assemble/questions.h"
#include "converters/config/options.h"
#include "converters/torch/import.h"
#include "converters/torch/optimizer/classes.h"
#include "converters/torch/optimizer/timing.h"
#include "onnx_ext/lower/forward_part.h"
#include "onnx_ext/run/run_file.h"
#include "onnx_ext/run/state.h"

namespace onnx_resume {
namespace {

std::vector<Group*> AllGroups(Run& run) {
  std::vector<Group*> groups;
  for (Optimizer& optimizer : run.optimizers) {
    for (Group& group : optimizer.groups) groups.push_back(&group);
  }
  return groups;
}

// The other run's graph may have other constants, but it must have the weights that are trained.
void MoveOnto(const Run& other, Run& run) {
  std::vector<Parameter> parameters = other.parameters;
  for (Parameter& parameter : parameters) parameter = {parameter.name, parameter.value};
  for (Group* group : AllGroups(run)) {
    for (size_t& index : group->parameters) {
      const Parameter& own = run.parameters[index];
      const auto found = std::ranges::find(parameters, own.name, &Parameter::name);
      if (found == parameters.end() || found->value.shape() != own.value.shape()) {
        Refuse(Unsupported("the model has no weight like the run's '", own.name,
                           "', so a new trace of it does not fit the run. Leave out `example`, `loss` and `graph`."));
      }
      *found = own;
      index = found - parameters.begin();
    }
  }
  run.parameters = std::move(parameters);
  run.checks = other.checks;
  run.proved = other.proved;
  for (const char* key : {"model_config", "loss", "loss_weights"}) run.source.erase(key);
  if (other.source.contains("loss")) run.source["loss"] = other.source.at("loss");
  if (run.parameters.size() != other.parameters.size()) run.source.erase("torch_layout");
}

void Freeze(const Strings& patterns, Run& run) {
  Globs freeze("freeze", patterns);
  for (Group* group : AllGroups(run)) {
    std::erase_if(group->parameters, [&](size_t index) {
      Parameter& parameter = run.parameters[index];
      if (!freeze.MatchAny({parameter.name})) return false;
      parameter = {parameter.name, parameter.value};
      return true;
    });
  }
  freeze.RequireAllUsed();
}

void TakeSettings(const Json& given, Group& group) {
  const torch::OptimizerClass* type = torch::FindOptimizerClass(TextMember(given, "class"));
  if (!type) Refuse(Invalid("'", TextMember(given, "class"), "' is none of torch's optimizers."));
  Config options(torch::CompleteOptions(*type, given.at("options")));
  const Group edited = torch::ReadGroup(*type, options);
  group.rule = edited.rule;
  group.decay = edited.decay;
  group.maximize = edited.maximize;
}

void TakeSchedulers(const Json& given, std::optional<int64_t> steps_per_epoch, Run& run) {
  if (run.optimizers.size() != 1)
    Refuse(Unsupported("the run has several optimizers, which take no new scheduler. Use the one from to_torch."));
  torch::StoredOptimizer stored{.key = "optimizer", .groups = given.at("groups"), .schedulers = given.at("states")};
  const ExportOptions options{.steps_per_epoch = steps_per_epoch, .live = true};
  torch::AddSchedules(stored, Json(), {}, options, {run.step, /*exact=*/true}, run.optimizers[0].groups, run);
}

void ReviseOptimizers(Config& changes, Run& run) {
  const std::vector<Group*> groups = AllGroups(run);
  const Json& edits = changes.Get("groups");
  if (!edits.is_null() && edits.size() != groups.size())
    Refuse(Invalid("the run has ", groups.size(), " parameter groups, and ", edits.size(), " were given."));
  for (size_t i = 0; i < edits.size(); ++i) {
    if (edits[i].contains("options")) TakeSettings(edits[i], *groups[i]);
    if (!edits[i].contains("lr")) continue;
    groups[i]->rate = {edits[i]["lr"].get<double>()};
    groups[i]->scheduled_settings.clear();
  }
  const auto steps_per_epoch =
      changes.Has("steps_per_epoch") ? std::optional(changes.Count("steps_per_epoch")) : std::nullopt;
  if (changes.Has("schedulers")) TakeSchedulers(changes.Get("schedulers"), steps_per_epoch, run);
  for (Parameter& parameter : run.parameters) {
    if (const Json& missed = Member(changes.Get("missed_updates"), parameter.name); !missed.is_null())
      parameter.missed_updates += missed.get<int64_t>();
  }
  if (changes.Has("plateau") || changes.Has("drop_plateau"))
    torch::KeepPlateau(changes.Flag("drop_plateau") ? Json() : changes.Get("plateau"), run);
  changes.Ignore({"plateau"});
  if (changes.Has("scaler")) run.loss_scale = torch::LossScaleOf(changes.Get("scaler"));
  if (!changes.Has("clip_global_norm")) return;
  const double limit = changes.Number("clip_global_norm");
  if (run.optimizers.size() != 1)
    Refuse(Unsupported("the run has several optimizers, and cannot clip their gradients together."));
  // The loop clips before the optimizer's step, and so before any clipping that is inside that step.
  std::vector<Spec>& steps = run.optimizers[0].steps;
  if (limit > 0) steps.insert(steps.begin(), torch::ClipGlobalNorm(limit));
  if (steps.size() < 2 || limit <= 0 || steps[1].kind != steps[0].kind) return;
  steps.erase(steps.begin() + (steps[1].Number("limit") < limit ? 0 : 1));
}

}  // namespace

Model Revise(const Model& model, const Model& forward, const Json& changes) {
  Config config(changes);
  Run run = DescribeRun(model);
  const bool keeps_graph = !config.Flag("no_graph");
  if (keeps_graph &&
      std::ranges::any_of(run.parameters, [](const Parameter& each) { return each.sparse_rows.has_value(); })) {
    Refuse(Unsupported(
        "the run updates an embedding row by row, and such a run cannot be changed after a resume. Undo the change."));
  }
  const Run other = DescribeRun(forward);
  if (&forward != &model) MoveOnto(other, run);
  std::unique_ptr<Network> network =
      keeps_graph ? NetworkOf(forward, other) : std::make_unique<Network>(run.parameters);
  config.Ignore({"plain_loop"});
  Freeze(config.Texts("freeze"), run);
  ReviseOptimizers(config, run);
  config.Finish();
  SettleQuestions({.live = true, .as_keywords = true}, run);

  if (network->loss) {
    const std::vector<Use> uses = UsesOf(*network);
    for (const size_t index : &forward == &model ? std::vector<size_t>() : TrainedParameters(run)) {
      if (uses[index] == Use::kUnused)
        Refuse(Invalid("the new loss does not depend on ", run.parameters[index].name, ". Hold it with `freeze`."));
    }
  } else {
    run.checks.clear();
    run.proved.clear();
    run.source.erase("model_config");
  }
  Model revised = TrainableModel(run, std::move(network));
  const auto before = InitializersOf(model);
  for (const auto& [name, tensor] : InitializersOf(revised)) {
    if ((name == kSeedName || name == kNoiseActiveName) && before.contains(name)) *tensor = *before.at(name);
  }
  return revised;
}

}  // namespace onnx_resume
