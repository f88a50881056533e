#include "converters/torch/optimizer/state.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cfloat>

#include "base/refusal.h"
#include "converters/torch/evidence.h"
#include "converters/torch/optimizer/class_of.h"
#include "converters/torch/optimizer/schedule_free.h"
#include "converters/torch/optimizer/timing.h"
#include "converters/torch/optimizer/traced.h"
#include "converters/torch/trainer.h"
#include "converters/torch/weights.h"
#include "optimizers/update.h"

namespace onnx_resume::torch {
namespace {

std::optional<int64_t> StepOf(const Slots& slots) {
  const auto step = slots.find("step");
  if (step == slots.end()) return std::nullopt;
  const double number = step->second.count() == 1 ? step->second.Item() : -1;
  if (!(number >= 0 && number < 0x1p53))
    Refuse(Corrupt("a parameter's step is not a whole number. Save the checkpoint again."));
  return static_cast<int64_t>(number);
}

// The weight's shape, as far as its slots show it.
std::optional<Shape> ShapeOf(const Slots& slots) {
  std::optional<Shape> shape;
  for (const auto& [name, tensor] : slots) {
    if (name != "step" && (!shape || tensor.shape().size() > shape->size())) shape = tensor.shape();
  }
  if (slots.contains("row_var") && slots.contains("col_var")) {
    shape = slots.at("row_var").shape();
    if (!shape->empty() && !slots.at("col_var").shape().empty()) shape->back() = slots.at("col_var").shape().back();
  } else if (slots.contains("exp_avg_sq_row") && slots.contains("exp_avg_sq_col") &&
             !slots.at("exp_avg_sq_col").shape().empty()) {
    shape = slots.at("exp_avg_sq_row").shape();
    shape->push_back(slots.at("exp_avg_sq_col").shape().back());
  }
  return shape;
}

// A file with sorted keys has no order, but an exporter lists the parameters whose names it keeps in the model's.
void OrderByGraph(const Graph& graph, const Binding& binding, Candidates& candidates) {
  std::set<std::string> tables;
  for (const Node& node : graph.nodes) {
    if (node.op == "Gather") tables.insert(node.inputs.at(0));
  }
  std::map<std::string, double> kept;
  std::erase_if(candidates.order, [&](size_t weight) { return !binding.found[weight].initializer; });
  for (const size_t weight : candidates.order) {
    const size_t index = binding.found[weight].initializer.value_or(0);
    const std::string& name = graph.initializers[index].name;
    // One exporter moves a tied table to where its last name is.
    if (binding.found[weight].by_name || !(IsGeneratedName(name) || tables.contains(name)))
      kept[candidates.weights[weight].names[0]] = static_cast<double>(index);
  }
  std::vector<double> positions(candidates.weights.size());
  candidates.doubtful.resize(positions.size());
  for (const size_t weight : candidates.order) {
    const std::string& name = candidates.weights[weight].names[0];
    const std::string bias = name.substr(0, name.rfind('.') + 1) + "bias";
    positions[weight] = kept.contains(name) ? kept[name] : kept.contains(bias) ? kept[bias] - 0.5 : -1;
    candidates.doubtful[weight] = positions[weight] == -1;
  }
  std::ranges::stable_sort(candidates.order, {}, [&](size_t weight) { return positions[weight]; });
}

}  // namespace

StateReader::StateReader(Checkpoint& checkpoint, const ExportOptions& options, const std::vector<bool>& frozen,
                         Run& run)
    : checkpoint_(checkpoint), options_(options), frozen_(frozen), run_(run) {
  for (size_t i = 0; i < checkpoint.optimizers.size(); ++i) ReadOptimizer(i);
  if (checkpoint.optimizers.size() > 1 && !options.no_graph) {
    run.Ask(
        {"Do the optimizers take turns, or have losses of their own? Then leave all but one out, or use --no-graph.",
         "ignore-key",
         {"KEY"},
         "All the optimizers take a step on every batch, with the gradients of the one loss."});
  }
  const std::string progress = SignOfProgress(checkpoint);
  if (HasStepped() == false && !progress.empty() && !options.fresh_optimizer && !options.live) {
    Refuse(Invalid("it was saved at ", progress,
                   ", but its optimizer has no state, as when a new one was made for the save. Save the one that "
                   "trained; or start a new one with --fresh-optimizer."));
  }
  for (size_t i = 0; i < classes_.size(); ++i) absl::StrAppend(&run.source.optimizer, i > 0 ? ", " : "", ClassName(i));
}

std::string StateReader::ClassName(size_t index) const {
  return classes_[index] ? classes_[index]->FullName() : checkpoint_.optimizers[index].class_name;
}

std::optional<bool> StateReader::HasStepped() const {
  if (std::ranges::any_of(entries_, [](const Entry& entry) { return entry.slots != nullptr; })) return true;
  const bool keeps_none =
      std::ranges::any_of(optimizer_.groups, [](const Group& group) { return group.rule.kind == "sgd"; });
  return keeps_none || entries_.empty() ? std::nullopt : std::optional(false);
}

std::vector<size_t> StateReader::IdleWeights() const {
  std::vector<size_t> idle;
  for (const Entrant& entrant : entrants_) {
    if (const auto weight = entrant.weight; weight && !entrant.trained && !frozen_[*weight]) idle.push_back(*weight);
  }
  return idle;
}

Group& StateReader::AddGroup(Group group) {
  const size_t number = optimizer_.groups.size();
  group.name = number == 0 ? optimizer_.name : absl::StrCat(optimizer_.name, "/group_", number);
  return optimizer_.groups.emplace_back(std::move(group));
}

// Its counts are slots like any other. The one called `step` only tells a scheduler's pace.
void StateReader::ReadTraced(size_t index, const Traced& traced) {
  const StoredOptimizer& stored = checkpoint_.optimizers[index];
  classes_.push_back(nullptr);
  optimizer_.state.insert(traced.shared.begin(), traced.shared.end());
  for (size_t number = 0; Group& group : TracedGroups(stored, traced, checkpoint_.weights)) {
    AddGroup(std::move(group));
    const Json& options = stored.groups[number++];
    for (size_t i = 0; const Json& id : options["params"]) {
      const Slots& slots = stored.state.at(IdText(id));
      const std::optional<int64_t> step = StepOf(slots);
      entries_.push_back({index, IdText(id), options["param_names"].at(i++), &slots, step});
      entrants_.push_back({optimizer_.groups.size() - 1, std::nullopt, true});
      if (step) updates_ = std::max(updates_.value_or(0), *step);
    }
  }
}

void StateReader::ReadOptimizer(size_t index) {
  StoredOptimizer& stored = checkpoint_.optimizers[index];
  if (stored.traced) return ReadTraced(index, *stored.traced);
  const OptimizerClass& type = *classes_.emplace_back(&ClassOf(stored, checkpoint_, options_, run_));
  if (type.is_schedule_free()) TakeScheduleFreeState(stored);
  // Adagrad makes its state at once, also for weights that never get a gradient.
  const auto was_updated = [](const Slots& slots) { return !slots.empty() && StepOf(slots) != 0; };
  const bool has_state =
      std::ranges::any_of(stored.state, [&](const auto& entry) { return was_updated(entry.second); });
  for (Json& options : stored.groups) {
    options = CompleteOptions(type, options);
    Config config(options);
    config.Ignore(
        {"params", "param_names", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"});
    if (stored.library_scheduler) config.Ignore({"lr_scale", "momentum", "initial_momentum"});
    for (const auto& [key, value] : options.items()) {
      if (value.is_string() || key.ends_with("names")) config.Ignore({key});  // Labels of the user's.
    }
    const Group& group = AddGroup(At(type.name, [&] { return ReadGroup(type, config); }));
    // A number may be the loop's own note. A switch that is on belongs to another rule.
    for (const auto& [key, value] : options.items()) {
      if (value == true && !config.WasRead(key) && !options_.live) {
        Refuse(Unsupported("its groups have '", key, "' switched on, which torch's ", type.name,
                           " lacks. So it is another library's optimizer. To continue with a new optimizer, add "
                           "--fresh-optimizer --optimizer NAME."));
      }
    }
    if (const absl::Status unread = Attempt([&] { config.Finish(); }); !unread.ok()) {
      if (options_.optimizer.is_null() && !options_.live)
        Refuse(Unsupported(unread.message(), " If the optimizer is torch's own ", type.name,
                           ", say so with --optimizer ", absl::AsciiStrToLower(type.name), "."));
      if (!options_.live && &options == &stored.groups[0])
        run_.answers.push_back(absl::StrCat("The optimizer is torch's own ", type.name, ", which ignores other keys."));
    }
    const bool keeps_state = has_state && group.rule.kind != "sgd";
    for (size_t i = 0; const Json& id : options["params"]) {
      const auto found = stored.state.find(IdText(id));
      const bool is_stored = keeps_state && found != stored.state.end() && !found->second.empty();
      const std::optional<int64_t> step = is_stored ? StepOf(found->second) : std::nullopt;
      const Slots* slots = is_stored && step != 0 ? &found->second : nullptr;
      const Json& name = options.contains("param_names") ? options["param_names"].at(i++) : id;
      entries_.push_back({index, IdText(id), name.is_string() ? name.get<std::string>() : "", slots, step});
      entrants_.push_back({optimizer_.groups.size() - 1, slots ? ShapeOf(*slots) : std::nullopt,
                           slots || !keeps_state || options_.live});
      if (slots && step) updates_ = std::max(updates_.value_or(0), *step);
    }
  }
  if (!has_state && type.counts_steps()) updates_ = updates_.value_or(0);
}

void StateReader::PlaceByName(const Strings& listed) {
  std::vector<size_t> named;
  for (size_t i = 0; i < entrants_.size(); ++i) {
    if (entrants_[i].trained || listed.size() == entrants_.size()) named.push_back(i);
  }
  if (!listed.empty() && listed.size() != named.size()) {
    Refuse(Invalid("--param-names lists ", listed.size(), " names, but the optimizer has ", entrants_.size(),
                   " parameters. List them all, group after group."));
  }
  Strings names = listed;
  for (size_t i = names.size(); i < named.size(); ++i) names.push_back(entries_[named[i]].name);
  const auto fits = [&](size_t name, size_t weight) {
    return entrants_[named[name]].shape.value_or(checkpoint_.weights[weight].value.shape()) ==
           checkpoint_.weights[weight].value.shape();
  };
  const auto matches = MatchNames(names, checkpoint_.weights, fits);
  for (size_t i = 0; i < names.size(); ++i) {
    const std::optional<size_t> weight = entrants_[named[i]].weight = matches[i];
    if (!weight)
      Refuse(Invalid("the optimizer's parameter '", names[i],
                     "' is not a weight of the model. Give the weights' names with --param-names; `onnx-resume "
                     "inspect` lists them."));
    if (!fits(i, *weight)) {
      Refuse(Invalid("the optimizer state tensors of parameter ", named[i], " do not have the shape of ", names[i],
                     ", ", ShapeText(checkpoint_.weights[*weight].value.shape()),
                     ". List the names in the optimizer's order."));
    }
  }
}

void StateReader::PlaceByNumber(const SourceGraph* graph, const Binding* binding) {
  const std::vector<NamedWeight>& weights = checkpoint_.weights;
  Candidates candidates{weights, {}, !checkpoint_.order_is_known, std::vector<bool>(weights.size(), true)};
  for (size_t i = 0; i < weights.size(); ++i) {
    if (MayBeParameter(weights[i])) candidates.order.push_back(i);
  }
  if (candidates.from_graph && graph) OrderByGraph(graph->model.graph, *binding, candidates);

  std::vector<bool> exempt;
  Globs no_decay("--no-decay", options_.no_decay);
  const bool by_trainer = no_decay.empty() && checkpoint_.trainer && optimizer_.groups.size() == 2;
  for (const NamedWeight& weight : weights)
    exempt.push_back(by_trainer ? TrainerExemptsFromDecay(weight) : no_decay.MatchAny(weight.names));
  no_decay.RequireAllUsed();
  const auto by_decay = [&](size_t group, size_t weight) {
    const Group& own = optimizer_.groups[group];
    return exempt[weight] ==
           (by_trainer ? group == 1 : !own.decay && !own.rule.Has("weight_decay") && !own.rule.Has("decay_after"));
  };
  if (by_trainer || !no_decay.empty()) candidates.may_belong = by_decay;
  std::vector<const StoredOptimizer*> owners;
  for (const StoredOptimizer& stored : checkpoint_.optimizers)
    owners.insert(owners.end(), stored.groups.size(), &stored);
  if (!owners.empty() && owners[0]->may_train) {
    candidates.may_belong = [&](size_t group, size_t weight) { return owners[group]->may_train(weights[weight]); };
  }
  candidates.groups_follow_each_other =
      checkpoint_.keeps_model_order && owners.size() > 2 && owners.size() == entrants_.size();
  // Without a graph, the module can settle the order later. A schedule-free weight needs its own state at once.
  const auto is_schedule_free = [](const OptimizerClass* type) { return type && type->is_schedule_free(); };
  if (options_.no_graph && !options_.fresh_optimizer && std::ranges::none_of(classes_, is_schedule_free))
    candidates.leave_open = [&] { has_open_order_ = true; };

  const auto attempt = [&] {
    for (Entrant& entrant : entrants_) entrant.weight.reset();
    has_open_order_ = false;
    return Attempt([&] { return NumberEntrants(entrants_, candidates); });
  };
  absl::StatusOr<bool> by_order = attempt();
  if (!by_order.ok() && by_trainer) {
    candidates.may_belong = nullptr;
    by_order = attempt();
  }
  // A parameter of integers is in the optimizer too, although it never gets a gradient.
  if (const std::vector<size_t> floats = candidates.order; !by_order.ok() && !candidates.from_graph) {
    for (size_t i = 0; i < weights.size(); ++i) {
      if (!IsFloat(weights[i].value.dtype()) && !weights[i].names[0].ends_with("num_batches_tracked"))
        candidates.order.insert(std::ranges::upper_bound(candidates.order, i), i);
    }
    if (const absl::StatusOr<bool> with_integers = attempt(); with_integers.ok()) {
      by_order = with_integers;
    } else {
      candidates.order = floats;
    }
  }
  // Frozen weights may or may not have been given to the optimizer.
  if (!by_order.ok() && std::erase_if(candidates.order, [&](size_t weight) { return frozen_[weight]; }) > 0)
    by_order = attempt();
  if (OrRefuse(by_order) && !checkpoint_.keeps_model_order) {
    run_.Ask({"Was the optimizer given weights of one shape in a different order than the model's?",
              "param-names",
              {"FILE"},
              "The optimizer has the weights in the model's order."});
  }
}

void StateReader::TakeSlots(const Entrant& entrant, const Entry& entry) {
  Parameter& parameter = run_.parameters[entrant.weight.value_or(0)];
  if (!entry.slots) return;
  if (!classes_[entry.optimizer]) {
    parameter.slots = *entry.slots;
    return;
  }
  const OptimizerClass& type = *classes_[entry.optimizer];
  const Slots& stored = *entry.slots;
  Strings expected = {"step", "RMS"};
  for (const SlotSpec& slot : SlotsOf(optimizer_, optimizer_.groups[entrant.group], parameter.value.shape())) {
    const auto taken = stored.find(expected.emplace_back(type.slots.at(slot.name)));
    if (taken == stored.end() || taken->second.count() != ElementCount(slot.shape)) {
      Refuse(Invalid("the optimizer state has no '", type.slots.at(slot.name), "' of the shape ", ShapeText(slot.shape),
                     " for ", parameter.name, ", so it is not ", type.FullName(),
                     ". To continue with a new optimizer, add --fresh-optimizer --optimizer NAME."));
    }
    const Tensor& value = taken->second;
    parameter.slots[slot.name] = value.shape() == slot.shape ? value : value.Reshaped(slot.shape);
    if (slot.shape.empty() && !parameter.value.shape().empty())
      parameter.slots[slot.name] = value.Cast(DType::kFloat32);
  }
  if (type.is_schedule_free()) LeaveEvalMode(checkpoint_.optimizers[entry.optimizer], entry.id, parameter);
  for (const auto& [name, tensor] : stored) {
    if (std::ranges::count(expected, name) == 0)
      Refuse(Unsupported(
          "the optimizer keeps '", name, "', which ", type.FullName(),
          " with these options does not. To continue with a new optimizer, add --fresh-optimizer --optimizer NAME."));
  }
}

std::vector<size_t> StateReader::Place(const SourceGraph* graph, const Binding* binding, const Strings& names) {
  if (!names.empty() || std::ranges::none_of(entries_, &std::string::empty, &Entry::name)) {
    PlaceByName(names);
  } else {
    PlaceByNumber(graph, binding);
  }
  std::vector<size_t> trained;
  for (size_t i = 0; i < entrants_.size(); ++i) {
    Entrant& entrant = entrants_[i];
    entrant.trained = entrant.trained && entrant.weight && !frozen_[*entrant.weight] &&
                      IsFloat(checkpoint_.weights[*entrant.weight].value.dtype());
    if (!entrant.trained) continue;
    trained.push_back(entrant.weight.value_or(0));
    TakeSlots(entrant, entries_[i]);
  }
  return trained;
}

void StateReader::KeepSparseRows(size_t weight, Use use) {
  Parameter& table = run_.parameters[weight];
  if (use != Use::kLookupOnly)
    Refuse(Unsupported("SparseAdam updates the rows that a batch looks up, but no graph shows ", table.name,
                       " being only looked up. Give one with --graph."));
  table.sparse_rows = {.freeze_weights = true, .freeze_slots = true};
}

void StateReader::AskOnMissedUpdates(const std::vector<bool>& goes_on, bool has_graph) const {
  std::vector<bool> keeps_pace(checkpoint_.optimizers.size());
  std::vector<Strings> behind(keeps_pace.size());
  for (size_t i = 0; i < entrants_.size(); ++i) {
    if (!entrants_[i].trained || !entries_[i].slots) continue;
    const size_t weight = entrants_[i].weight.value_or(0);
    if (run_.parameters[weight].missed_updates <= 0) keeps_pace[entries_[i].optimizer] = true;
    if (run_.parameters[weight].missed_updates > 0 && !goes_on[weight])
      behind[entries_[i].optimizer].push_back(run_.parameters[weight].name);
  }
  for (size_t i = 0; i < behind.size(); ++i) {
    if (behind[i].empty() || (!keeps_pace[i] && !has_graph)) continue;
    if (keeps_pace[i]) {
      run_.Ask({"These have missed some updates. Are they frozen now?", "freeze", behind[i],
                "These have missed some updates, and are trained from here on: " + SomeOf(behind[i]) + "."});
    } else {
      run_.Ask(
          {"One optimizer has taken fewer steps than another, and a run steps all on every batch. To step them at "
           "their own intervals in your own loop, leave out the graph. Or does it step with the others from here on?",
           "train", behind[i], "", true});
    }
  }
}

Json StateReader::Finish(const std::vector<Use>& uses, const std::vector<bool>& goes_on, bool has_graph) {
  const Progress progress = ProgressOf(checkpoint_, updates_);
  const bool stepped = HasStepped() == true;
  run_.step = options_.fresh_optimizer ? 0 : progress.batches.value_or(0);
  Json layout = Json::array();
  for (size_t index = 0, first = 0; index < checkpoint_.optimizers.size();
       first += checkpoint_.optimizers[index++].groups.size()) {
    StoredOptimizer& stored = checkpoint_.optimizers[index];
    AddSchedules(stored, options_.schedule, checkpoint_, options_, progress,
                 std::span(optimizer_.groups).subspan(first, stored.groups.size()), run_);
    layout.push_back({{"class", ClassName(index)},
                      {"param_groups", stored.groups},
                      {"schedulers", stored.schedulers},
                      {"state", Json::array()}});
    if (stored.traced) layout.back()["places"] = stored.traced->places;
  }
  // Without a count of its own, an optimizer needs to know only whether it has begun.
  optimizer_.count = updates_.value_or(std::max<int64_t>(run_.step, stepped));

  Optimizer starting = optimizer_;
  Strings unused;
  for (size_t i = 0; i < entrants_.size(); ++i) {
    if (!entrants_[i].trained) continue;
    const Entry& entry = entries_[i];
    const size_t weight = entrants_[i].weight.value_or(0);
    Parameter& parameter = run_.parameters[weight];
    if (uses[weight] == Use::kUnused) {
      if (entry.slots) {
        Refuse(Invalid("the optimizer has been training ", parameter.name,
                       ", but in this graph the loss does not depend on it. ",
                       options_.live ? "A backward hook or a custom autograd.Function can cut it off: remove that. If "
                                       "the loop no longer trains it, "
                                       "pass `freeze`."
                                     : "Give --loss a loss for each output; or freeze it with --freeze."));
      }
      unused.push_back(parameter.name);
      continue;
    }
    if (ClassName(entry.optimizer) == "torch.optim.SparseAdam") KeepSparseRows(weight, uses[weight]);
    Group& group = optimizer_.groups[entrants_[i].group];
    group.parameters.push_back(weight);
    if (group.rule.Is("epsilon_at", "floor") && group.rule.Number("epsilon1") == FLT_EPSILON &&
        parameter.value.dtype() != DType::kFloat32) {
      group.rule.settings["epsilon1"] = parameter.value.dtype() == DType::kFloat64   ? DBL_EPSILON
                                        : parameter.value.dtype() == DType::kFloat16 ? 0x1p-10
                                                                                     : 0x1p-7;
    }
    if (group.rule.kind == "muon" && parameter.value.shape().size() != 2)
      Refuse(Invalid("Muon takes only matrices, and ", parameter.name, " is not one. Freeze it with --freeze."));
    layout[entry.optimizer]["state"].push_back(Json::array({entry.id, weight}));
    if (!entry.slots || options_.fresh_optimizer) starting.groups[entrants_[i].group].parameters.push_back(weight);
  }
  StartFresh(starting, run_.parameters);
  if (options_.fresh_optimizer) optimizer_.count = 0;
  for (size_t i = 0; i < entrants_.size() && !options_.fresh_optimizer; ++i) {
    Parameter* parameter = entrants_[i].trained ? &run_.parameters[entrants_[i].weight.value_or(0)] : nullptr;
    if (!parameter || parameter->slots.empty()) continue;
    parameter->missed_updates =
        optimizer_.count - (entries_[i].slots ? entries_[i].step.value_or(optimizer_.count) : 0);
  }
  AskOnMissedUpdates(goes_on, has_graph);
  if (!unused.empty())
    run_.Conclude("The loss does not depend on these, so they are not updated: " + SomeOf(unused) + ".");
  const bool hides_freezing =
      std::ranges::any_of(optimizer_.groups, [](const Group& group) { return group.rule.kind == "sgd"; });
  if (hides_freezing && options_.freeze.empty())
    run_.Ask(
        {"Did a weight have requires_grad=False?", "freeze", {"GLOB"}, "Every weight of the optimizer is trained."});
  run_.optimizers.push_back(optimizer_);
  return layout;
}

}  // namespace onnx_resume::torch
