#include "converters/keras/optimizer/state.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <cmath>

#include "converters/keras/optimizer/classes.h"
#include "converters/keras/optimizer/variable_layout.h"
#include "optimizers/update.h"

namespace onnx_resume::keras {
namespace {

using Kind = VariableRole::Kind;
using Routing = OptimizerSetup::Routing;
using enum Generation;

constexpr const char* kOrFresh = " To continue with a new optimizer instead, add --fresh-optimizer.";

class Restorer {
 public:
  Restorer(const Checkpoint& checkpoint, const OptimizerSetup& setup, const std::vector<TrainedWeight>& weights,
           Run& run)
      : checkpoint_(checkpoint),
        setup_(setup),
        weights_(weights),
        run_(run),
        counts_(setup.optimizers.size()),
        products_(setup.optimizers.size()) {}

  void Restore() {
    if (checkpoint_.slots_are_linked) {
      FromBundle();
    } else if (!checkpoint_.optimizers.empty() && !checkpoint_.optimizers[0].variables.empty()) {
      FromList(checkpoint_.optimizers[0].variables);
    }
    for (size_t i = 0; i < run_.optimizers.size(); ++i) Complete(i);
    if (run_.loss_scale && run_.loss_scale->growth_steps > 0 && !has_scale_) {
      run_.Assume(
          "The file does not hold the current loss scale, so it starts again from its initial value. That matters only "
          "if a gradient overflows.");
    }
  }

 private:
  void FromList(const std::vector<StoredVariable>& variables) {
    if (setup_.routing == Routing::kByName) {
      std::ranges::fill(counts_, variables[0].tensor.ToInts().at(0));
      return;
    }
    std::vector<VariableLayout> layouts;
    for (const std::vector<TrainedWeight>& order : Orders()) {
      for (VariableLayout& layout : FittingLayouts(setup_, checkpoint_.dialect, order, run_, variables)) {
        if (std::ranges::count(layouts, layout) == 0) layouts.push_back(std::move(layout));
      }
    }
    const bool only_scalars =
        std::ranges::all_of(variables, [](const StoredVariable& variable) { return variable.tensor.shape().empty(); });
    if (layouts.empty() && only_scalars) return;
    if (layouts.size() != 1) RefuseLayout(variables, layouts.size());
    for (size_t i = 0; i < variables.size(); ++i) Take(layouts[0][i], variables[i]);
  }

  // Some versions give no slots to a weight without a gradient, and the earliest sort the weights by name.
  std::vector<std::vector<TrainedWeight>> Orders() const {
    std::vector orders = {weights_, weights_};
    std::erase_if(orders[1], [](const TrainedWeight& weight) { return weight.use == Use::kUnused; });
    if (orders[1].size() == weights_.size()) orders.pop_back();
    if (const Dialect& dialect = checkpoint_.dialect; dialect.standalone() && !dialect.AtLeast(2, 0, 8)) {
      if (dialect.AtLeast(2, 0, 6)) orders.push_back(weights_);
      std::ranges::stable_sort(orders.back(), {}, &TrainedWeight::stored_name);
    }
    return orders;
  }

  [[noreturn]] void RefuseLayout(const std::vector<StoredVariable>& variables, size_t ways) const {
    Refuse(Invalid("the ", variables.size(), " stored variables of the optimizer ",
                   ways == 0 ? "do not fit " : "fit in more than one way ", setup_.optimizers[0].type->name, " (",
                   NameOf(setup_.optimizers[0].generation), ") over the ", weights_.size(),
                   " trainable weights. Perhaps layers were frozen or unfrozen after compile(). List the weights that "
                   "the optimizer has, in its order, with --param-names.",
                   kOrFresh));
  }

  void Take(const VariableRole& role, const StoredVariable& variable) {
    const Tensor& tensor = variable.tensor;
    switch (role.kind) {
      case Kind::kSlot:
        CheckName(role.parameter, variable.name);
        run_.parameters[role.parameter].slots[role.slot] = tensor;
        break;
      case Kind::kCount: counts_[role.optimizer] = tensor.ToInts()[0]; break;
      case Kind::kStep: run_.step = tensor.ToInts()[0]; break;
      case Kind::kRate: TakeHyperparameter(role.optimizer, "learning_rate", tensor.Item()); break;
      case Kind::kMomentumProduct: products_[role.optimizer] = tensor.Item(); break;
      case Kind::kLossScale:
        if (run_.loss_scale) run_.loss_scale->scale = tensor.Item();
        has_scale_ = true;
        break;
      case Kind::kGoodSteps:
        if (run_.loss_scale) run_.loss_scale->good_steps = tensor.ToInts()[0];
        break;
      case Kind::kUnused: break;
    }
  }

  // Shapes alone would let the slots of one layer go to another of the same size.
  void CheckName(size_t parameter, const std::string& slot) {
    if (stored_names_.empty()) {
      for (const TrainedWeight& weight : weights_) stored_names_[weight.parameter] = weight.stored_name;
    }
    if (slot.empty() || NamesWeight(slot, stored_names_[parameter]) || slot.find("Variable") != std::string::npos)
      return;
    // A name that holds a weight's role belongs to some weight, if not to a trainable one.
    const std::string& own = stored_names_[parameter];
    if (own.empty() || !NamesWeight(slot, own.substr(own.rfind('/') + 1))) return;
    const std::string layer = own.substr(0, own.rfind('/'));
    if (own.find('/') == std::string::npos ||
        NamesWeight(slot, layer.substr(layer.rfind('/') + 1) + own.substr(layer.size())))
      return;
    Refuse(Invalid("by its position the optimizer state ", slot, " belongs to ", own,
                   ", but its name says otherwise. Perhaps layers were frozen or unfrozen after compile(). List the "
                   "weights that the optimizer has, in its order, with --param-names.",
                   kOrFresh));
  }

  // The config's double stays if the variable is only its rounding.
  void TakeHyperparameter(size_t index, const std::string& key, double stored) {
    const auto overrule = [&](double& value) {
      value = static_cast<float>(value) == static_cast<float>(stored) ? value : stored;
    };
    const KerasOptimizer& source = setup_.optimizers[index];
    // Nadam's formula never reads this variable.
    if (key == "decay" && source.group.rule.kind == "nadam") return;
    const Argument* argument = source.type->FindArgument(key);
    const std::string ours(argument ? argument->ours : key);
    for (Group& group : run_.optimizers[index].groups) {
      if (key == "learning_rate") {
        overrule(group.rate.base);
      } else if (key == "weight_decay" && group.decay) {
        overrule(group.decay->amount.base);
      } else if (group.rule.settings.contains(ours) && std::holds_alternative<double>(group.rule.settings[ours])) {
        overrule(std::get<double>(group.rule.settings[ours]));
      } else if (key == "decay") {
        const auto decay = std::ranges::find(group.rate.schedules, "inverse_time", &Spec::kind);
        if (decay == group.rate.schedules.end() && stored > 0)
          group.rate.schedules.push_back({"inverse_time", {{"steps", 1.0}, {"factor", stored}}});
      } else if (key == "momentum" && stored != 0) {
        Refuse(Invalid("the checkpoint has the momentum ", stored,
                       ", but the optimizer's config has none. Give its true config with --optimizer."));
      }
    }
  }

  void FromBundle() {
    std::vector<const StoredOptimizer*> stored;
    for (const StoredOptimizer& optimizer : checkpoint_.optimizers) {
      // An Addons MultiOptimizer itself has only a count.
      const bool is_outer =
          setup_.routing == Routing::kByName && optimizer.scalars.size() == 1 && optimizer.linked_slots.empty();
      if (is_outer) std::ranges::fill(counts_, optimizer.scalars.begin()->second.ToInts()[0]);
      if (!is_outer) stored.push_back(&optimizer);
    }
    if (stored.empty()) return;
    if (stored.size() != setup_.optimizers.size()) {
      Refuse(Invalid("the checkpoint holds ", stored.size(), " optimizers (",
                     absl::StrJoin(stored, ", ", [](std::string* text, const auto* each) { *text += each->key; }),
                     "), but the config describes ", setup_.optimizers.size(),
                     ". Save the model with just its own optimizer."));
    }
    // Slots show which is which. Those without any are taken in order.
    std::vector<const StoredOptimizer*> chosen(stored.size());
    for (const TrainedWeight& weight : weights_) {
      const auto owner = std::ranges::find_if(stored, [&](const StoredOptimizer* each) {
        const auto slot = each->linked_slots.lower_bound({weight.object, ""});
        return slot != each->linked_slots.end() && slot->first.first == weight.object;
      });
      if (owner == stored.end() || chosen[weight.optimizer]) continue;
      chosen[weight.optimizer] = *owner;
      stored.erase(owner);
    }
    if (stored.size() > 1) {
      run_.Ask(
          {"Does the checkpoint list the inner optimizers that have no state in a different order than the config?",
           "optimizer",
           {"FILE.json"},
           "The inner optimizers are in the order of the config."});
    }
    for (size_t i = 0, next = 0; i < chosen.size(); ++i) FromBundle(chosen[i] ? *chosen[i] : *stored[next++], i);
  }

  void FromBundle(const StoredOptimizer& stored, size_t index) {
    static const std::map<std::string, Kind> kinds = {{"iter", Kind::kCount},
                                                      {"_iterations", Kind::kCount},
                                                      {"_learning_rate", Kind::kRate},
                                                      {"momentum_cache", Kind::kMomentumProduct},
                                                      {"_u_product", Kind::kMomentumProduct},
                                                      {"current_loss_scale", Kind::kLossScale},
                                                      {"good_steps", Kind::kGoodSteps}};
    if (stored.generation == kKeras2) FromList(stored.variables);
    for (const auto& [key, tensor] : stored.scalars) {
      if (kinds.contains(key)) {
        Take({kinds.at(key), index}, {"", tensor});
      } else {
        TakeHyperparameter(index, key, tensor.Item());
      }
    }
    const KerasOptimizer& source = setup_.optimizers[index];
    // TensorFlow 1's Adam keeps beta2^(count + 1), and Keras counts only the steps that it took itself.
    if (const auto power = stored.scalars.find("beta2_power");
        power != stored.scalars.end() && source.group.rule.Has("beta2") && power->second.Item() > 1e-30) {
      counts_[index] = std::llround(std::log(power->second.Item()) /
                                    std::log(static_cast<float>(source.group.rule.Number("beta2")))) -
                       1;
    }
    size_t taken = 0;
    for (const TrainedWeight& weight : weights_) {
      if (weight.optimizer != index) continue;
      Parameter& parameter = run_.parameters[weight.parameter];
      for (const SlotSpec& slot : SlotsOf(run_.optimizers[index], weight.group, parameter.value.shape())) {
        const auto& renamed = source.type->slots;
        const auto found =
            stored.linked_slots.find({weight.object, renamed.contains(slot.name) ? renamed.at(slot.name) : slot.name});
        if (found == stored.linked_slots.end()) continue;
        parameter.slots[slot.name] = found->second;
        ++taken;
      }
    }
    if (taken != stored.linked_slots.size()) {
      Refuse(Invalid("the checkpoint has ", stored.linked_slots.size(), " tensors of optimizer state, of which ",
                     source.type->name, " over the trainable weights uses ", taken,
                     ". Give the true configs with --optimizer and --model-config.", kOrFresh));
    }
  }

  // Nothing in the graph orders the two. Measured from Keras 2.0.8 to 2.3.1; before 2.0.7 the count is a float.
  bool ReadsCountLate(const KerasOptimizer& source) const {
    const Dialect& dialect = checkpoint_.dialect;
    return source.generation == kStandalone && dialect.standalone() && dialect.AtLeast(2, 0, 7);
  }

  void Complete(size_t index) {
    Optimizer& optimizer = run_.optimizers[index];
    const KerasOptimizer& source = setup_.optimizers[index];
    optimizer.count = counts_[index].value_or(0);
    if (optimizer.count < 0) Refuse(Corrupt("the optimizer's count is negative. Save the checkpoint again."));
    run_.step = std::max(run_.step, optimizer.count);
    if (counts_[index] && ReadsCountLate(source)) {
      ++optimizer.count;
      run_.Conclude(
          "This Keras advances its count while a step reads it, and in practice the step sees the advanced count. So "
          "does this run.");
    }
    for (const Group& group : optimizer.groups) {
      const double product = group.rule.kind == "nadam" && counts_[index] ? MomentumProduct(index, group) : 0;
      for (const size_t member : group.parameters) {
        Parameter& parameter = run_.parameters[member];
        if (group.rule.kind == "nadam") parameter.slots["momentum_product"] = Tensor::Scalar(DType::kFloat32, product);
        for (const SlotSpec& slot : SlotsOf(optimizer, group, parameter.value.shape())) {
          if (!parameter.slots.contains(slot.name)) RefuseMissingSlots(source, parameter);
        }
      }
      const Scheduled decay = group.decay.value_or(WeightDecay()).amount;
      if (!counts_[index] && !(group.rate.schedules.empty() && decay.schedules.empty())) {
        Refuse(Invalid(
            "the learning rate depends on the iteration count, which this Keras does not save for ", source.type->name,
            ". Give the config with --optimizer FILE.json, with the current learning rate and no decay.", kOrFresh));
      }
    }
    if (!counts_[index])
      run_.Conclude(
          "The file holds no iteration count. This optimizer does not need one, and steps are numbered from 0.");
  }

  [[noreturn]] void RefuseMissingSlots(const KerasOptimizer& source, const Parameter& parameter) const {
    std::string advice = "Save the model after training, with include_optimizer=True.";
    if (setup_.routing == Routing::kByName) {
      advice =
          "Addons' MultiOptimizer does not save the state (the slot variables) of its inner optimizers. Save a "
          "tf.train.Checkpoint that lists each of them.";
    } else if (source.generation == kLegacy && checkpoint_.layout == Checkpoint::Layout::kByClass) {
      advice = "A legacy optimizer leaves no state in a .keras file or a pickle. Save to .h5 instead.";
    }
    Refuse(Invalid("the file has the config of the optimizer ", source.type->name, ", but no optimizer state for ",
                   parameter.name, ". ", advice, kOrFresh));
  }

  double MomentumProduct(size_t index, const Group& group) {
    const double unseen = ReadsCountLate(setup_.optimizers[index]) ? NadamProduct(group.rule, 1) : 1;
    const double once_per_step = NadamProduct(group.rule, run_.optimizers[index].count) / unseen;
    const double stored = products_[index].value_or(-1);
    if (setup_.optimizers[index].generation != kKeras2 || std::abs(stored - once_per_step) < 1e-3 * once_per_step)
      return stored >= 0 ? stored : once_per_step;
    // A compiled step multiplies it once for nearly each weight, so it soon vanishes.
    const double product = stored >= 0 ? stored : std::pow(once_per_step, static_cast<double>(weights_.size()));
    if (product > 1e-4) {
      Refuse(Unsupported(
          "in its first steps, Keras 2's Nadam depends on how its step was traced, which the file does not say. "
          "Train a few more steps and save again.",
          kOrFresh));
    }
    if (stored < 0)
      run_.Conclude(
          "The file does not hold Nadam's product of momenta. By now it is almost zero, as it does in a compiled "
          "fit().");
    return product;
  }

  const Checkpoint& checkpoint_;
  const OptimizerSetup& setup_;
  const std::vector<TrainedWeight>& weights_;
  Run& run_;
  std::vector<std::optional<int64_t>> counts_;
  std::vector<std::optional<double>> products_;
  std::map<size_t, std::string> stored_names_;
  bool has_scale_ = false;
};

}  // namespace

bool NamesWeight(const std::string& slot, const std::string& weight) {
  const auto words = [](const std::string& name) {
    return absl::StrCat("_", absl::StrReplaceAll(name, {{":0", ""}, {"/", "_"}}), "_");
  };
  return words(slot).find(words(weight)) != std::string::npos;
}

void RestoreState(const Checkpoint& checkpoint, const OptimizerSetup& setup, const std::vector<TrainedWeight>& weights,
                  Run& run) {
  Restorer(checkpoint, setup, weights, run).Restore();
}

}  // namespace onnx_resume::keras
