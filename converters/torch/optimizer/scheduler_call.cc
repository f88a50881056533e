#include "converters/torch/optimizer/scheduler_call.h"

#include "base/python_literal.h"
#include "converters/config/recipe.h"
#include "converters/torch/optimizer/schedulers.h"

namespace onnx_resume::torch {
namespace {

Json Picked(const Json& from, std::initializer_list<const char*> keys) {
  Json picked = Json::object();
  for (const char* key : keys) {
    if (from.contains(key)) picked[key] = from[key];
  }
  return picked;
}

Json OneCycleArguments(const Json& state, const Json& options) {
  const Json& phases = state.at("_schedule_phases");
  const double initial = options.at("initial_lr");
  Json kwargs = Picked(options, {"max_lr"});
  kwargs.update({{"total_steps", state.at("total_steps")},
                 {"pct_start", (phases.at(0).at("end_step").get<double>() + 1) / state["total_steps"].get<double>()},
                 {"div_factor", options.at("max_lr").get<double>() / initial},
                 {"final_div_factor", initial / options.at("min_lr").get<double>()},
                 {"three_phase", phases.size() == 3}});
  if (state.contains("_anneal_func_type")) kwargs["anneal_strategy"] = state["_anneal_func_type"];
  kwargs.update(Picked(state, {"cycle_momentum"}));
  kwargs.update(Picked(options, {"base_momentum", "max_momentum"}));
  return kwargs;
}

Json CyclicArguments(const Json& state, size_t index) {
  const double total = state.at("total_size");
  const double up = total * state.at("step_ratio").get<double>();
  Json kwargs = {{"base_lr", state.at("base_lrs").at(index)},
                 {"max_lr", state.at("max_lrs").at(index)},
                 {"step_size_up", up},
                 {"step_size_down", total - up}};
  kwargs.update(Picked(state, {"mode", "gamma", "cycle_momentum"}));
  return kwargs;
}

// MultiStepLR counts how often each milestone was given.
Json MilestonesOf(const Json& counter) {
  constexpr int kMostRepeats = 8;
  Json milestones = Json::array();
  for (const auto& [text, count] : counter.items()) {
    for (int i = 0; i < count && i < kMostRepeats; ++i) milestones.push_back(ParsePythonLiteral(text).value_or(text));
  }
  return milestones;
}

Json ArgumentsOf(const SchedulerClass& type, const Json& state, const Json& options, size_t index) {
  if (type.name == "OneCycleLR") return OneCycleArguments(state, options);
  if (type.name == "CyclicLR") return CyclicArguments(state, index);
  Json kwargs = Json::object();
  for (const Json& child : Member(state, "_schedulers"))
    kwargs["schedulers"].push_back(CallOfScheduler(child, options, index));
  if (type.name == "SequentialLR") kwargs["milestones"] = state["_milestones"];
  for (const Argument& argument : type.arguments) {
    const Json& value = Member(state, argument.theirs);
    kwargs[argument.theirs] = value.is_object() ? MilestonesOf(value) : value;
  }
  if (type.name == "SWALR") kwargs = {{"swa_lr", options.at("swa_lr")}, {"anneal_epochs", state["anneal_epochs"]}};
  if (type.name != "ReduceLROnPlateau") return kwargs;
  kwargs = Picked(state, {"mode", "factor", "patience", "threshold", "threshold_mode", "cooldown"});
  if (index < Member(state, "min_lrs").size()) kwargs["min_lr"] = state["min_lrs"][index];
  return kwargs;
}

}  // namespace

Json CallOfScheduler(const Json& state, const Json& options, size_t index) {
  const SchedulerClass* type = RecognizeScheduler(state);
  if (!type) return {{"name", state.contains("lr_lambdas") ? "LambdaLR" : "a custom scheduler"}};
  // An old or edited state may lack an argument.
  const auto arguments =
      Attempt([&] { return At(type->name, [&] { return ArgumentsOf(*type, state, options, index); }); });
  return Call(type->name, arguments.value_or(Json::object()));
}

}  // namespace onnx_resume::torch
