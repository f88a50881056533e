#include "converters/torch/stock_layout.h"

#include <absl/strings/str_join.h>

#include <algorithm>

#include "base/refusal.h"
#include "converters/torch/config.h"
#include "converters/torch/optimizer/classes.h"
#include "converters/torch/optimizer/schedule_free.h"
#include "converters/torch/optimizer/schedulers.h"
#include "optimizers/schedules.h"

namespace onnx_resume::torch {
namespace {

[[noreturn]] void RefuseInexact(std::string_view cause) {
  Refuse(Unsupported("no built-in PyTorch optimizer resumes this run exactly: ", cause,
                     ". The Python package does: onnx_resume.load(path).to_torch()."));
}

// A group's options, as its scheduler would have left them.
void SetPresentValues(const Group& group, int64_t position, Json& options) {
  options["lr"] = group.rate.schedules.empty() ? group.rate.base : ValueAt(group.rate, position);
  for (const auto& [key, scheduled] : group.scheduled_settings)
    (key == "beta1" ? options["betas"][0] : options["momentum"]) = ValueAt(scheduled, position);
}

void AdvanceSchedulers(Json& optimizer, int64_t position) {
  Json rates = Json::array();
  for (const Json& group : optimizer["param_groups"]) rates.push_back(group["lr"]);
  for (Json& scheduler : optimizer.at("schedulers")) {
    const int64_t ticks = scheduler.value("_ticks", int64_t{1});
    if (ticks < 1) Refuse(Corrupt("the manifest gives a scheduler epochs of ", ticks, " steps."));
    scheduler.erase("_ticks");
    AdvanceScheduler(scheduler, position / ticks, rates);
    if (ticks > 1)
      scheduler["T_cur"] =
          scheduler["T_cur"].get<double>() + static_cast<double>(position % ticks) / static_cast<double>(ticks);
  }
}

Json KeptLayout(const Run& run) {
  if (run.source.settings_edited) RefuseInexact("its hyperparameters were edited after the export");
  Json layout = run.source.layout;
  size_t index = 0;
  const auto group = [&]() -> const Group& {
    if (run.optimizers.empty() || index >= run.optimizers[0].groups.size())
      Refuse(Corrupt("the manifest lists more parameter groups for PyTorch than the run has."));
    return run.optimizers[0].groups[index];
  };
  for (Json& optimizer : layout.at("optimizers")) {
    const Group& first = group();
    const int64_t position = ScheduleCount(run, run.optimizers[0], first);
    for (Json& options : optimizer.at("param_groups")) {
      SetPresentValues(group(), position, options);
      if (group().rule.kind == "schedule_free") SetScheduleFreeState(run, group(), options);
      ++index;
    }
    AdvanceSchedulers(optimizer, position);
  }
  return layout;
}

// Where torch keeps the same information in another form.
void ConvertSlots(const Group& group, Parameter& parameter) {
  const Spec& rule = group.rule;
  if (parameter.constraint) RefuseInexact(parameter.name + " has a constraint");
  if (parameter.sparse_rows)
    RefuseInexact("TensorFlow updates the looked-up rows of " + parameter.name + " in its own way");
  if (rule.Is("rate_in_buffer", true) && parameter.slots.contains("momentum")) {
    if (group.rate.base == 0) RefuseInexact("its momentum buffer includes the learning rate, which is 0");
    parameter.slots["momentum"] =
        parameter.slots["momentum"].Affine((rule.kind == "momentum" ? -1 : 1) / group.rate.base, 0);
  }
  if (rule.kind == "adagrad" && rule.Text("epsilon_at") == "inside")
    parameter.slots["accumulator"] = parameter.slots["accumulator"].Affine(1, rule.Number("epsilon"));
}

// An optimizer of one group, and its schedulers.
Json StockOptimizer(const Run& run, const Optimizer& optimizer, const Group& group) {
  Recipe recipe{group, optimizer.steps, run.loss_scale};
  const auto config = Attempt([&] { return WriteConfig(recipe); });
  if (!config.ok()) RefuseInexact("it has the update rule " + group.rule.kind);
  if (!recipe.differences.empty()) RefuseInexact(absl::StrJoin(recipe.differences, "; "));
  Json stock = {{"schedulers", Json::array()}, {"state", Json::array()}};
  for (const Json& link : Member(*config, "chain")) {
    const std::string name = link.at("name");
    if (const OptimizerClass* type = FindOptimizerClass(name)) {
      Json options = CompleteOptions(*type, link.at("kwargs"));
      options.update({{"maximize", group.maximize}, {"params", Json::array()}, {"param_names", Json::array()}});
      stock.update({{"class", type->FullName()}, {"param_groups", Json::array({options})}});
    } else if (name.find("lr_scheduler") != std::string::npos) {
      stock["schedulers"].push_back(NewSchedulerState(link, stock["param_groups"]));
    }
  }
  if (stock["schedulers"].empty()) return stock;
  Json& options = stock["param_groups"][0];
  options["initial_lr"] = options["lr"];
  const int64_t position = ScheduleCount(run, optimizer, group);
  options["lr"] = ValueAt(ReadScheduler({{"_schedulers", stock["schedulers"]}}, options, 0).rate, position);
  AdvanceSchedulers(stock, position);
  return stock;
}

// Groups that differ only in their options go into one optimizer.
bool Absorb(Json& into, const Json& other) {
  const auto is_adam = [](const Json& stock) {
    return TextMember(stock, "class").starts_with("torch.optim.Adam") && stock["param_groups"][0].contains("amsgrad");
  };
  const bool undecayed_adam = is_adam(into) && is_adam(other) && other["param_groups"][0]["weight_decay"] == 0;
  if (into["class"] != other["class"] && !undecayed_adam) return false;
  Json schedulers = into["schedulers"];
  if (schedulers.size() != other["schedulers"].size()) return false;
  for (size_t i = 0; i < schedulers.size(); ++i) {
    Json theirs = other["schedulers"][i];
    for (const char* key : {"base_lrs", "_last_lr"}) {
      schedulers[i][key].push_back(theirs[key][0]);
      theirs[key] = schedulers[i][key];
    }
    if (theirs != schedulers[i]) return false;
  }
  into["schedulers"] = schedulers;
  into["param_groups"].push_back(other["param_groups"][0]);
  return true;
}

// For a run that did not come from PyTorch. Converts its slots.
Json DerivedLayout(Run& run) {
  Json layout = {{"names", Json::array()}, {"optimizers", Json::array()}};
  for (const Parameter& parameter : run.parameters) layout["names"].push_back(Json::array({parameter.name}));
  Json& stocks = layout["optimizers"];
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Group& group : optimizer.groups) {
      const Json stock = StockOptimizer(run, optimizer, group);
      if (stocks.empty() || !Absorb(stocks.back(), stock)) stocks.push_back(stock);
      for (const size_t index : group.parameters) {
        ConvertSlots(group, run.parameters[index]);
        Json& options = stocks.back()["param_groups"].back();
        options["params"].push_back(stocks.back()["state"].size());
        options["param_names"].push_back(run.parameters[index].name);
        stocks.back()["state"].push_back(Json::array({DumpJson(options["params"].back()), index}));
      }
    }
  }
  return layout;
}

template <typename AnyJson>
AnyJson* FindPlateau(AnyJson& json) {
  if (!json.is_structured()) return nullptr;
  if (json.contains("patience") && json.contains("num_bad_epochs")) return &json;
  for (AnyJson& child : json) {
    if (AnyJson* found = FindPlateau(child)) return found;
  }
  return nullptr;
}

}  // namespace

Json KeptOptimizers(const Run& run) {
  return run.source.layout.is_null() || run.source.settings_edited ? Json::array() : KeptLayout(run)["optimizers"];
}

bool HasPlateau(const Json& schedulers) { return FindPlateau(schedulers) != nullptr; }

Json PlateauState(const Run& run) {
  const Json* state = FindPlateau(run.source.layout);
  return state ? *state : Json();
}

void KeepPlateau(const Json& state, Run& run) {
  Json* kept = FindPlateau(run.source.layout);
  if (!kept) return;
  if (!state.is_null()) *kept = state;
  for (Json& optimizer : run.source.layout.at("optimizers")) {
    if (state.is_null() && FindPlateau(optimizer)) optimizer["schedulers"] = Json::array();
  }
}

void ForgetSchedulers(Run& run) {
  if (run.source.layout.is_null()) return;
  for (Json& optimizer : run.source.layout.at("optimizers")) optimizer["schedulers"] = Json::array();
}

Json StockLayout(Run& run) {
  Json layout = run.source.layout.is_null() ? DerivedLayout(run) : KeptLayout(run);
  for (const Json& optimizer : layout["optimizers"]) {
    if (!optimizer.contains("places")) continue;
    Refuse(Unsupported("the run has the update rule of ", TextMember(optimizer, "class"),
                       ", whose state dict only that class ",
                       "can write. Fill one with onnx_resume.load(path).to_torch(module, optimizer=yours)."));
  }
  if (DumpJson(layout["optimizers"]).find("\"_opaque\"") != std::string::npos)
    RefuseInexact("its scheduler is custom code, whose state cannot be advanced");
  return layout;
}

}  // namespace onnx_resume::torch
