#include "converters/torch/optimizer/edits.h"

#include "converters/torch/optimizer/classes.h"
#include "converters/torch/optimizer/timing.h"
#include "converters/torch/stock_layout.h"

namespace onnx_resume::torch {
namespace {

void TakeSettings(const Json& given, Group& group) {
  const OptimizerClass* type = FindOptimizerClass(TextMember(given, "class"));
  if (!type) Refuse(Invalid("'", TextMember(given, "class"), "' is none of torch's optimizers."));
  Config options(CompleteOptions(*type, given.at("options")));
  const Group edited = ReadGroup(*type, options);
  group.rule = edited.rule;
  group.decay = edited.decay;
  group.maximize = edited.maximize;
}

void TakeSchedulers(const Json& given, std::optional<int64_t> steps_per_epoch, Run& run) {
  if (run.optimizers.size() != 1)
    Refuse(Unsupported("the run has several optimizers, which take no new scheduler. Use the one from to_torch."));
  StoredOptimizer stored{.key = "optimizer", .groups = given.at("groups"), .schedulers = given.at("states")};
  const ExportOptions options{.steps_per_epoch = steps_per_epoch, .live = true};
  AddSchedules(stored, Json(), {}, options, {run.step, /*exact=*/true}, run.optimizers[0].groups, run);
}

}  // namespace

void ReviseOptimizers(Config& changes, Run& run) {
  std::vector<Group*> groups;
  for (Optimizer& optimizer : run.optimizers) {
    for (Group& group : optimizer.groups) groups.push_back(&group);
  }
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
  if (changes.Has("plateau") || changes.Has("drop_plateau"))
    KeepPlateau(changes.Flag("drop_plateau") ? Json() : changes.Get("plateau"), run);
  changes.Ignore({"plateau"});
  if (changes.Has("scaler")) run.loss_scale = LossScaleOf(changes.Get("scaler"));
}

}  // namespace onnx_resume::torch
