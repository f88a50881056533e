// The optimizers of a TensorFlow 1 graph: the nodes behind its train_op that change variables.
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <cmath>

#include "base/registry.h"
#include "converters/tensorflow/session.h"
#include "onnx_ext/run/build_model.h"
#include "optimizers/schedules.h"
#include "optimizers/update.h"

namespace onnx_resume::tf1 {
namespace {

struct VariableUpdate {
  int variable;
  Spec rule;
  Port rate = {};
  Port gradient = {};
  std::map<std::string, int> slots = {};
  std::vector<int> powers = {};  // Adam's beta1_power and beta2_power.
  bool is_sparse = false;
};

class TrainingReader {
 public:
  explicit TrainingReader(Session& session)
      : s_(session), g_(session.graph), options_(session.assembly.options), run_(session.assembly.run) {}

  void Read() {
    ChooseTrainOps();
    std::vector<std::vector<VariableUpdate>> optimizers;
    for (const int train_op : s_.train_ops) FindCounter(train_op);
    for (const int train_op : s_.train_ops) {
      if (!IsWrapper(train_op)) optimizers.push_back(UpdatesOf(train_op));
    }
    TakeWeights();
    if (s_.counter && s_.saved.contains(*s_.counter) && s_.saved[*s_.counter].count() == 1)
      run_.step = s_.saved[*s_.counter].ToInts()[0];
    for (const std::vector<VariableUpdate>& updates : optimizers) AddOptimizer(updates);
    RequireNoOtherChanges();
  }

 private:
  void ChooseTrainOps() {
    std::set<std::string> unused(options_.ignore_keys.begin(), options_.ignore_keys.end());
    keeps_average_ = unused.erase(kAverageKey) == 0;
    Strings names;
    for (const int train_op : g_.Collection("train_op")) {
      if (unused.erase(g_[train_op].name) > 0) continue;
      s_.train_ops.push_back(train_op);
    }
    for (const int train_op : s_.train_ops) {
      if (!IsWrapper(train_op)) names.push_back(g_[train_op].name);
    }
    if (!unused.empty()) Refuse(Invalid("--ignore-key '", *unused.begin(), "' is none of the graph's train ops."));
    if (names.empty())
      Refuse(Invalid("its graph has no train op of a tf.train optimizer. Save the graph that was trained."));
    if (names.size() > 1) {
      run_.Ask({"Do the train ops " + SomeOf(names) + " take turns? Then leave all but one out.",
                "ignore-key",
                {"NAME"},
                "All the train ops run on every batch."});
    }
  }

  // TF-Slim adds a second train op: the loss, once the optimizer's own has run.
  bool IsWrapper(int train_op) const {
    return g_[train_op].op == "Identity" && g_[train_op].after.size() == 1 && g_[train_op].after[0] != train_op &&
           std::ranges::count(s_.train_ops, g_[train_op].after[0]) > 0;
  }

  std::vector<int> WritersIn(int train_op) const {
    std::vector<int> writers = g_.Ancestors({train_op}, TfGraph::Edges::kAll);
    std::erase_if(writers, [&](int each) { return !g_[each].Writes() || !g_.VariableOf(g_[each].Input(0)); });
    return writers;
  }

  int VariableAt(Port port) const {
    const std::optional<int> variable = g_.VariableOf(port);
    if (!variable) Refuse(Unsupported("an optimizer keeps its state in ", g_[port].name, ", which is no variable."));
    return *variable;
  }

  void FindCounter(int train_op) {
    const TfNode& node = g_[train_op];
    if (!node.op.starts_with("AssignAdd")) return;
    if (s_.counter)
      Refuse(Unsupported("several train ops advance the global step. Leave all but one out with --ignore-key."));
    s_.counter = VariableAt(node.Input(0));
    s_.optimizer_state.insert(*s_.counter);
    s_.updates.insert(train_op);
  }

  VariableUpdate ReadApply(const TfNode& node) {
    const std::string name = node.op.substr(node.op.find("Apply") + 5);
    const ApplyEntry* entry = FindEntry(ApplyEntries(), name);
    const bool is_nesterov = node.Int("use_nesterov") != 0;
    if (!entry || (is_nesterov && name != "Momentum") || node.Int("multiply_linear_by_lr") != 0 ||
        node.Int("update_slots", 1) == 0)
      Refuse(Unsupported("it is none of tf.train's optimizers."));
    VariableUpdate update{.variable = VariableAt(node.Input(0)), .rule = entry->rule};
    update.is_sparse = absl::StrContains(node.op, "Sparse");
    if (is_nesterov) update.rule.settings["nesterov"] = true;
    for (size_t at = 1; const std::string_view word : absl::StrSplit(entry->inputs, ' ')) {
      const Port input = node.Input(at++);
      if (word == "RATE") {
        update.rate = input;
      } else if (word == "GRADIENT") {
        update.gradient = update.is_sparse ? LookedUpRows(input) : input;
        at += update.is_sparse;
      } else if (word == "POWER") {
        update.powers.push_back(VariableAt(input));
      } else if (word.starts_with('@')) {
        update.slots[std::string(word.substr(1))] = VariableAt(input);
      } else if (word == "STEP") {
        if (!s_.counter) Refuse(Unsupported("it reads a global step that the train op does not advance."));
      } else if (!options_.replaces_optimizer()) {
        update.rule.settings[std::string(word)] = NumberAt(input, s_);
      }
    }
    return update;
  }

  // Before repeated rows are added up.
  Port LookedUpRows(Port gradient) const {
    return g_[gradient].op == "UnsortedSegmentSum" ? g_[gradient].Input(0) : gradient;
  }

  // For an embedding, GradientDescent and Adam spell their rules out, in the scope <optimizer>/update_<variable>/.
  std::optional<VariableUpdate> ReadSpelledOut(const TfNode& node, const std::vector<int>& writers,
                                               const std::vector<VariableUpdate>& dense) {
    const int variable = VariableAt(node.Input(0));
    const std::string scope = node.name.substr(0, node.name.rfind('/') + 1);
    if (!scope.ends_with("/update_" + g_[variable].name + "/")) return std::nullopt;
    if (node.IsAny({"ScatterSub", "ResourceScatterAdd"}) && g_[node.Input(2)].op == "Mul") {
      const TfNode& scaled = g_[node.Input(2)];
      if ((node.op == "ScatterSub") == (g_[scaled.Input(0)].op == "Neg")) return std::nullopt;
      const Port rows = node.op == "ScatterSub" ? scaled.Input(0) : g_[scaled.Input(0)].Input(0);
      return VariableUpdate{
          .variable = variable, .rule = {"sgd"}, .rate = scaled.Input(1), .gradient = rows, .is_sparse = true};
    }
    // Adam decays both moments whole, adds to their rows, and then moves the whole variable.
    std::vector<const TfNode*> additions;
    for (const int writer : writers) {
      if (g_[writer].name.starts_with(scope) && g_[writer].op.ends_with("ScatterAdd")) additions.push_back(&g_[writer]);
    }
    const auto like = std::ranges::find_if(dense, [&](const VariableUpdate& each) { return each.rule.kind == "adam"; });
    if (!node.op.starts_with("AssignSub") || additions.size() != 2 || like == dense.end()) return std::nullopt;
    VariableUpdate update = *like;
    update.variable = variable;
    update.is_sparse = true;
    for (const TfNode* addition : additions) {
      const Port scaled = g_[addition->Input(2)].Input(0);
      const bool is_first_moment = g_[scaled].op == "UnsortedSegmentSum";
      update.slots[is_first_moment ? "m" : "v"] = VariableAt(addition->Input(0));
      if (is_first_moment) update.gradient = LookedUpRows(scaled);
    }
    if (update.slots["m"] == like->slots.at("m") || update.slots["v"] == like->slots.at("v")) return std::nullopt;
    return update;
  }

  std::vector<VariableUpdate> UpdatesOf(int train_op) {
    const std::vector<int> writers = WritersIn(train_op);
    std::vector<VariableUpdate> updates;
    for (const int writer : writers) {
      const TfNode& node = g_[writer];
      if (!absl::StrContains(node.op, "Apply")) continue;
      updates.push_back(At(absl::StrCat("the node ", node.name, " (", node.op, ")"), [&] { return ReadApply(node); }));
      s_.updates.insert(writer);
    }
    for (const int writer : writers) {
      const auto update = s_.updates.contains(writer) ? std::nullopt : ReadSpelledOut(g_[writer], writers, updates);
      if (!update) continue;
      updates.push_back(*update);
      s_.updates.insert(writer);
    }
    if (updates.empty()) {
      Refuse(Unsupported("the train op ", g_[train_op].name,
                         " applies none of tf.train's optimizers, so its optimizer is custom code."));
    }
    std::ranges::sort(updates, {}, &VariableUpdate::variable);
    for (const VariableUpdate& update : updates) {
      if (!s_.trained.insert(update.variable).second)
        Refuse(
            Unsupported("two updates train ", g_[update.variable].name, ". Leave one train op out with --ignore-key."));
      for (const auto& [slot, variable] : update.slots) s_.optimizer_state.insert(variable);
      s_.optimizer_state.insert(update.powers.begin(), update.powers.end());
    }
    return updates;
  }

  // tf.train.ExponentialMovingAverage takes (shadow - weight) * (1 - decay) from each shadow.
  bool TakeAverage(int variable) {
    std::string_view name = g_[variable].name;
    if (!absl::ConsumeSuffix(&name, absl::StrCat("/", kAverageKey))) return false;
    const std::optional<int> weight = g_.Find(std::string(name));
    if (!weight || !s_.trained.contains(*weight)) return false;
    s_.optimizer_state.insert(variable);
    if (!keeps_average_) return true;
    std::optional<SavedAverage>& average = s_.assembly.average;
    if (!average) average = {kAverageKey};
    average->tensors[std::string(name)] = s_.saved[variable];
    for (const int writer : s_.WritersOf(variable)) {
      const TfNode& change = g_[g_[writer].Input(1)];
      const auto share = Attempt([&] { return NumberAt(change.Input(1), s_); });
      if (change.op == "Mul" && share.ok()) average->decay = 1 - *share;
    }
    return true;
  }

  void TakeWeights() {
    for (const int variable : s_.trained) {
      if (!s_.saved.contains(variable))
        Refuse(
            Invalid("the checkpoint lacks ", g_[variable].name, ", which its graph trains. Save all the variables."));
    }
    for (const auto& [variable, tensor] : s_.saved) {
      if (s_.optimizer_state.contains(variable) || TakeAverage(variable)) continue;
      std::string name = g_[variable].name;
      while (name == kStepName || name == kLossName || name == kRateName) name += "_";
      s_.parameter_of[variable] = run_.parameters.size();
      run_.parameters.push_back({name, tensor});
    }
  }

  // Adam has no count, but beta^(count + 1). Once that is lost in rounding, the count no longer matters.
  int64_t CountOf(const VariableUpdate& update) {
    constexpr double kLeastPower = 1e-20;
    for (size_t i = update.powers.size(); i-- > 0 && s_.saved.contains(update.powers[i]);) {
      const Tensor& power = s_.saved[update.powers[i]];
      const double beta = update.rule.Number(i == 0 ? "beta1" : "beta2");
      if (power.count() != 1 || !(beta > 0 && beta < 1)) continue;
      const double count = std::log(std::clamp(power.Item(), kLeastPower, beta)) / std::log(beta) - 1;
      if (!(count < 0x1p50)) continue;
      if (power.Item() <= kLeastPower) return std::max(run_.step, static_cast<int64_t>(count));
      // Each step rounds the product once more.
      const bool is_step = std::abs(count - static_cast<double>(run_.step)) < 0.5 + 1e-4 * count;
      return is_step ? run_.step : std::llround(count);
    }
    return run_.step;
  }

  void TakeSlots(const VariableUpdate& update, const Optimizer& optimizer, const Group& group) {
    Parameter& parameter = run_.parameters[s_.parameter_of[update.variable]];
    const auto saved = [&](int variable) {
      if (s_.saved.contains(variable)) return s_.saved[variable];
      Refuse(Invalid("the checkpoint lacks ", g_[variable].name, ", as when the Saver was made before the optimizer. ",
                     "Save all the variables; or add --fresh-optimizer."));
    };
    if (!options_.fresh_optimizer) std::ranges::for_each(update.powers, saved);
    for (const SlotSpec& slot : SlotsOf(optimizer, group, parameter.value.shape()))
      parameter.slots[slot.name] =
          options_.fresh_optimizer ? slot.Fresh(parameter.value) : saved(update.slots.at(slot.name));
    // A sparse kernel leaves the other rows alone. For some rules the dense one does the same.
    const bool freezes = update.rule.kind != "sgd" && update.rule.kind != "adagrad" && update.rule.kind != "adam";
    if (update.is_sparse && (freezes || !optimizer.steps.empty()))
      parameter.sparse_rows = {.freeze_weights = freezes, .freeze_slots = freezes};
  }

  void AddOptimizer(const std::vector<VariableUpdate>& updates) {
    std::vector<Port> gradients;
    for (const VariableUpdate& update : updates) gradients.push_back(update.gradient);
    if (options_.replaces_optimizer()) {
      s_.gradients.insert(s_.gradients.end(), gradients.begin(), gradients.end());
      return;
    }
    Optimizer optimizer{run_.optimizers.empty() ? "optimizer" : absl::StrCat("optimizer_", run_.optimizers.size())};
    optimizer.steps = ClippingOf(gradients, s_);
    s_.gradients.insert(s_.gradients.end(), gradients.begin(), gradients.end());
    optimizer.count = CountOf(updates[0]);
    if (!s_.counter) run_.step = std::max(run_.step, optimizer.count);
    std::map<Port, Scheduled> rates;
    for (VariableUpdate update : updates) {
      if (update.rule.kind == "rmsprop" && update.rule.Number("momentum") == 0) update.rule.settings.erase("momentum");
      const Port source = g_.Through(update.rate);
      if (!rates.contains(source)) rates[source] = At("the learning rate", [&] { return RateAt(source); });
      auto group = std::ranges::find_if(
          optimizer.groups, [&](const Group& each) { return each.rule == update.rule && each.rate == rates[source]; });
      if (group == optimizer.groups.end()) {
        const size_t number = optimizer.groups.size();
        group = optimizer.groups.insert(
            group, {number == 0 ? optimizer.name : absl::StrCat(optimizer.name, "/group_", number), update.rule,
                    rates[source]});
        group->clock.counts_batches = optimizer.count != run_.step;
      }
      group->parameters.push_back(s_.parameter_of[update.variable]);
      TakeSlots(update, optimizer, *group);
    }
    const bool follows_count = !options_.schedule.is_null() && TextMember(options_.schedule, "name") != "hold";
    if (follows_count && !s_.counter && updates[0].powers.empty() && !options_.fresh_optimizer)
      Refuse(Invalid("nothing in it counts the steps, so --schedule would begin again. Use --schedule hold."));
    run_.optimizers.push_back(std::move(optimizer));
  }

  Scheduled RateAt(Port port) {
    const Scheduled rate = ScheduledAt(port, s_);
    if (!rate.schedules.empty() && !s_.saved.contains(s_.counter.value_or(-1)) && !options_.fresh_optimizer)
      Refuse(Invalid("it follows the global step, which the checkpoint lacks. Save all the variables."));
    return TextMember(options_.schedule, "name") == "hold" ? Scheduled{ValueAt(rate, run_.step)} : rate;
  }

  // As a constraint or a decoupled weight decay would make.
  void RequireNoOtherChanges() {
    const std::vector<int> all = g_.Ancestors(s_.train_ops, TfGraph::Edges::kAll);
    const std::set<int> in_step(all.begin(), all.end());
    for (int writer = 0; writer < g_.size(); ++writer) {
      const TfNode& node = g_[writer];
      const int variable = node.Writes() ? g_.VariableOf(node.Input(0)).value_or(-1) : -1;
      if (!s_.trained.contains(variable) || s_.updates.contains(writer) || node.name == g_[variable].name + "/Assign")
        continue;
      if (in_step.contains(writer) && !options_.replaces_optimizer()) {
        Refuse(
            Unsupported("each step also changes ", g_[variable].name, " with ", node.name, ", as a constraint or a ",
                        "custom optimizer would. To continue without that, add --fresh-optimizer --optimizer NAME."));
      }
      // Loading a value into a variable reads none.
      if (absl::StrContains(node.op, "Apply") || absl::StrContains(node.name, "/update_") || node.in.size() < 2)
        continue;
      const std::vector<int> behind = g_.Ancestors({node.in.back().node});
      if (std::ranges::count(behind, variable) == 0) continue;
      run_.Ask({"Does the loop run other nodes that change the weights, such as " + node.name + "? A run cannot.",
                "",
                {},
                "The loop changes the weights only with its train op."});
      return;
    }
  }

  static constexpr const char* kAverageKey = "ExponentialMovingAverage";

  Session& s_;
  const TfGraph& g_;
  const ExportOptions& options_;
  Run& run_;
  bool keeps_average_ = true;
};

}  // namespace

void ReadTraining(Session& session) { TrainingReader(session).Read(); }

const std::vector<ApplyEntry>& ApplyEntries() {
  const std::pair<std::string, Setting> inside = {"epsilon_at", "inside"};
  const std::pair<std::string, Setting> in_buffer = {"rate_in_buffer", true};
  const std::pair<std::string, Setting> start = {"initial_accumulator", 0.1};
  static const std::vector<ApplyEntry> entries = {
      {"GradientDescent", {"sgd"}, "RATE GRADIENT"},
      {"Momentum", {"momentum"}, "@momentum RATE GRADIENT momentum"},
      {"Adam", {"adam", {{"epsilon_at", "raw"}}}, "@m @v POWER POWER RATE beta1 beta2 epsilon GRADIENT"},
      {"Adagrad", {"adagrad", {inside, start, {"epsilon", 0.0}}}, "@accumulator RATE GRADIENT"},
      {"Adadelta", {"adadelta"}, "@v @delta RATE rho epsilon GRADIENT"},
      {"RMSProp", {"rmsprop", {inside, in_buffer}}, "@v @momentum RATE rho momentum epsilon GRADIENT"},
      {"CenteredRMSProp",
       {"rmsprop", {inside, in_buffer, {"centered", true}}},
       "@mean @v @momentum RATE rho momentum epsilon GRADIENT"},
      {"Ftrl", {"ftrl", {start}}, "@accumulator @linear GRADIENT RATE l1 l2 rate_power"},
      {"FtrlV2", {"ftrl", {start}}, "@accumulator @linear GRADIENT RATE l1 l2 l2_shrinkage rate_power"},
      {"ProximalGradientDescent", {"proximal"}, "RATE l1 l2 GRADIENT"},
      {"ProximalAdagrad", {"proximal", {start}}, "@accumulator RATE l1 l2 GRADIENT"},
      {"AdagradDA", {"dual_averaging"}, "@sum @accumulator GRADIENT RATE l1 l2 STEP"},
  };
  return entries;
}

}  // namespace onnx_resume::tf1
