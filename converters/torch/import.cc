#include "converters/torch/import.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>

#include <algorithm>

#include "base/refusal.h"
#include "converters/torch/config.h"
#include "converters/torch/formats/writer.h"
#include "converters/torch/optimizer/classes.h"
#include "converters/torch/optimizer/schedulers.h"
#include "optimizers/schedules.h"

namespace onnx_resume::torch {
namespace {

[[noreturn]] void RefuseInexact(std::string_view cause) {
  Refuse(Unsupported("no stock PyTorch optimizer continues this run exactly: ", cause,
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
    if (group.rate.base == 0) RefuseInexact("its momentum holds the rate, which is 0");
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
  if (!config.ok()) RefuseInexact("it has the rule " + group.rule.kind);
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

void WriteSlots(const OptimizerClass& type, const Parameter& parameter, int64_t steps, SaveWriter& out) {
  out.Dict([&] {
    if (type.counts_steps()) out.Text("step");
    if (type.module != "torch.optim" || type.name == "SparseAdam") {
      out.Value(steps);
    } else if (type.counts_steps()) {
      out.Value(Tensor::Scalar(DType::kFloat32, static_cast<double>(steps)));
    }
    for (const auto& [slot, tensor] : parameter.slots) {
      const std::string& name = type.slots.at(slot);
      Shape shape = tensor.shape();
      if (name == "row_var" || name == "col_var") shape.insert(shape.end() - (name == "col_var"), 1);
      out.Text(name);
      out.Value(shape == tensor.shape() ? tensor : tensor.Reshaped(shape));
    }
  });
}

void WriteOptimizer(const Run& run, const Json& layout, SaveWriter& out) {
  const OptimizerClass* type = FindOptimizerClass(TextMember(layout, "class"));
  if (!type) Refuse(Corrupt("the manifest names an optimizer class that we do not know. Upgrade onnx-resume."));
  std::map<size_t, int64_t> counts;
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Group& group : optimizer.groups) {
      for (const size_t index : group.parameters) {
        counts[index] = optimizer.count - run.parameters[index].missed_updates;
        // SGD does not dampen its first step, which it tells by the absence of a buffer.
        if (counts[index] == 0 && group.rule.NumberOr("dampening", 0) != 0) counts.erase(index);
      }
    }
  }
  out.Dict([&] {
    out.Text("state");
    out.Dict([&] {
      for (const Json& entry : layout.at("state")) {
        const Parameter& parameter = run.parameters.at(entry.at(1));
        if (parameter.slots.empty() || !counts.contains(entry[1].get<size_t>())) continue;
        const int64_t steps = counts.at(entry[1]);
        int64_t number = 0;
        out.Value(absl::SimpleAtoi(entry[0].get<std::string>(), &number) ? Json(number) : entry[0]);
        WriteSlots(*type, parameter, steps, out);
      }
    });
    out.Text("param_groups");
    out.Value(layout.at("param_groups"));
  });
}

void WriteCheckpoint(const Run& run, const Json& layout, SaveWriter& out) {
  out.Text("model");
  out.Dict([&] {
    for (size_t index = 0; const Json& names : layout.at("names")) {
      const size_t storage = out.AddStorage(run.parameters.at(index++).value);
      for (const Json& name : names) {
        out.Value(name);
        out.View(storage);
      }
    }
  });
  const Json& optimizers = layout.at("optimizers");
  Json schedulers = Json::array();
  for (const Json& optimizer : optimizers)
    schedulers.insert(schedulers.end(), optimizer["schedulers"].begin(), optimizer["schedulers"].end());
  const auto write_optimizers = [&] {
    for (const Json& optimizer : optimizers) WriteOptimizer(run, optimizer, out);
  };
  out.Text(optimizers.size() == 1 ? "optimizer" : "optimizers");
  optimizers.size() == 1 ? write_optimizers() : out.List(write_optimizers);
  Json rest = {{"step", run.step}};
  if (!schedulers.empty())
    rest[schedulers.size() == 1 ? "scheduler" : "schedulers"] = schedulers.size() == 1 ? schedulers[0] : schedulers;
  if (const auto& scale = run.loss_scale) {
    rest["scaler"] = {{"scale", scale->scale},
                      {"growth_factor", scale->growth_factor},
                      {"backoff_factor", scale->backoff_factor},
                      {"growth_interval", scale->growth_steps},
                      {"_growth_tracker", scale->good_steps}};
  }
  for (const auto& [key, value] : rest.items()) {
    out.Text(key);
    out.Value(value);
  }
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

int64_t PeriodOf(const Run& run) {
  const std::vector<Group>& groups = run.optimizers.at(0).groups;
  return groups.empty() || groups[0].rate.schedules.empty() ? 1 : groups[0].clock.period;
}

// A checkpoint cannot make the loop do these, so its user must say that it will.
void RequireOfLoop(const Run& run, const Loop& loop) {
  Strings duties;
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Spec& step : loop.clips ? std::vector<Spec>() : optimizer.steps) {
      duties.push_back(absl::StrCat("call ", step.kind == "clip_value" ? "clip_grad_value_" : "clip_grad_norm_",
                                    step.kind == "clip_norm" ? " on each weight" : "", " with ", step.Number("limit"),
                                    "   --loop-clips"));
    }
  }
  // At an epoch's end, the file is what the run's own loop would have saved. Within one, that loop would step too late.
  const int64_t period = PeriodOf(run);
  if (loop.steps_per_epoch ? loop.steps_per_epoch != period : run.step % period != 0) {
    duties.push_back(absl::StrCat("step the scheduler after ", period - run.step % period,
                                  " more updates, and then once in ", period, "   --steps-per-epoch ", period));
  }
  if (duties.empty()) return;
  Refuse(Invalid("a checkpoint cannot hold all that this run does. Say that your loop will:\n    ",
                 absl::StrJoin(duties, "\n    "),
                 "\n  Or use onnx_resume.load(path).to_torch(), which does it for you."));
}

Strings NotesFor(const Run& run, const Json& layout) {
  Strings notes;
  for (const Json& optimizer : layout["optimizers"]) {
    notes.push_back(absl::StrCat("optimizer     ", TextMember(optimizer, "class"), " with ",
                                 optimizer["param_groups"].size(), " group(s)"));
    for (const Json& state : optimizer["schedulers"]) {
      const SchedulerClass* type = RecognizeScheduler(state);
      notes.push_back(
          absl::StrCat("scheduler     ", type ? type->name : "LambdaLR, made with the same schedule as before"));
    }
  }
  if (const int64_t period = PeriodOf(run); period > 1)
    notes.push_back(absl::StrCat("epoch         ", run.step % period, " of its ", period, " batches are done"));
  if (run.source.layout.is_null())
    notes.emplace_back(
        "model         has the run's own names and layouts; onnx_resume.load(path).to_torch(module) maps them to a "
        "module's");
  return notes;
}

}  // namespace

Json KeptOptimizers(const Run& run) {
  return run.source.layout.is_null() || run.source.settings_edited ? Json::array() : KeptLayout(run)["optimizers"];
}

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

Strings Import(const Run& run, const std::filesystem::path& path, const Loop& loop) {
  Run converted = run;
  const Json layout = run.source.layout.is_null() ? DerivedLayout(converted) : KeptLayout(run);
  if (DumpJson(layout["optimizers"]).find("\"_opaque\"") != std::string::npos)
    RefuseInexact("its scheduler is custom code, whose state we cannot advance");
  RequireOfLoop(run, loop);
  SaveWriter out;
  out.Dict([&] { WriteCheckpoint(converted, layout, out); });
  out.Save(path);
  return NotesFor(run, layout);
}

}  // namespace onnx_resume::torch
