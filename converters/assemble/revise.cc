#include "converters/assemble/revise.h"

#include <algorithm>
#include <ranges>

#include "converters/assemble/objective.h"
#include "converters/assemble/questions.h"
#include "converters/config/options.h"
#include "onnx_ext/lower/forward_part.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/open_order.h"
#include "onnx_ext/run/run_file.h"
#include "onnx_ext/run/state.h"

namespace onnx_resume {
namespace {

// The other run's graph may have other constants, but it must have the weights that are trained.
void MoveOnto(const Run& other, Run& run) {
  std::vector<Parameter> parameters = other.parameters;
  for (Parameter& parameter : parameters) parameter = {parameter.name, parameter.value};
  for (Optimizer& optimizer : run.optimizers) {
    for (size_t& index : optimizer.groups | std::views::transform(&Group::parameters) | std::views::join) {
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
  // The layout goes by the weights' positions.
  const auto moved = std::ranges::mismatch(run.parameters, parameters, {}, &Parameter::name, &Parameter::name).in1;
  if (moved - run.parameters.begin() < std::ssize(Member(run.source.layout, "names"))) run.source.layout = nullptr;
  run.parameters = std::move(parameters);
  run.checks = other.checks;
  run.proved = other.proved;
  run.source.model_config = run.source.loss_weights = nullptr;
  run.source.loss = other.source.loss;
  run.source.call = other.source.call;
}

void TakeOrder(const Strings& names, Run& run) {
  if (!HasOpenOrder(run)) return;
  // The run has one name for a tied weight, and the module may list it under another.
  std::map<std::string, std::string> own_name;
  for (size_t i = 0; const Json& aliases : run.source.layout.at("names")) {
    for (const Json& alias : aliases) own_name[alias] = run.parameters.at(i).name;
    ++i;
  }
  Strings order;
  for (const std::string& name : names) order.push_back(own_name[WithoutWrappers(name)]);
  std::map<size_t, size_t> moved = SettleOrder(order, run);
  for (Json& optimizer : run.source.layout.at("optimizers")) {
    for (Json& entry : optimizer.at("state")) entry.at(1) = moved[entry.at(1)];
  }
}

}  // namespace

Model Revise(const Model& model, const Model& forward, const Json& changes,
             absl::FunctionRef<void(Config&, Run&)> revise_optimizers) {
  Config config(changes);
  Run run = DescribeRun(model);
  if (config.Has("parameter_order")) TakeOrder(config.Texts("parameter_order"), run);
  RequireRulesSayAll(model, run);
  const std::string settings = SettingsText(run);
  const bool keeps_graph = !config.Flag("no_graph");
  if (keeps_graph && &forward != &model &&
      std::ranges::any_of(run.parameters, [](const Parameter& each) { return each.sparse_rows.has_value(); })) {
    Refuse(Unsupported(
        "the run updates an embedding row by row, and such a run takes no new trace after a resume. Undo the change."));
  }
  const Run other = DescribeRun(forward);
  if (&forward != &model) MoveOnto(other, run);
  std::unique_ptr<Network> network =
      keeps_graph ? NetworkOf(forward, other) : std::make_unique<Network>(run.parameters);
  config.Ignore({"plain_loop"});
  Globs freeze("freeze", config.Texts("freeze"));
  FreezeIf(run, [&](size_t weight) { return freeze.MatchAny({run.parameters[weight].name}); });
  freeze.RequireAllUsed();
  revise_optimizers(config, run);
  for (Parameter& parameter : run.parameters) {
    if (const Json& missed = Member(config.Get("missed_updates"), parameter.name); !missed.is_null())
      parameter.missed_updates += missed.get<int64_t>();
  }
  // The loop clips before the optimizer's step, and so before any clipping that is inside that step.
  ClipInLoop(config.Number("clip_global_norm", 0), /*comes_first=*/true, run);
  run.source.settings_edited |= SettingsText(run) != settings;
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
    run.source.model_config = nullptr;
  }
  KeepNoiseSettings(model, *network);
  return TrainableModel(run, std::move(network));
}

}  // namespace onnx_resume
