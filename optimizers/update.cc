#include "optimizers/update.h"

#include "base/registry.h"
#include "optimizers/custom_rule.h"
#include "optimizers/schedules.h"

namespace onnx_resume {
namespace {

class UpdateBuilder {
 public:
  UpdateBuilder(const Run& run, const std::map<std::string, Value>& state, std::map<std::string, Gradient> gradients,
                const RuleRunner& rules)
      : run_(run), state_(state), gradients_(std::move(gradients)), rules_(rules) {}

  Update Build() && {
    if (run_.loss_scale) Unscale(*run_.loss_scale);
    for (const Optimizer& optimizer : run_.optimizers) UpdateOptimizer(optimizer);
    for (const auto& [name, tensor] : SharedState(run_)) update_.next.emplace(name, Now(name));
    update_.next[std::string(kStepName)] = Now(kStepName) + 1;
    return std::move(update_);
  }

 private:
  Value Now(std::string_view name) const { return state_.at(std::string(name)); }

  // A group's numbers for this update.
  struct GroupNow {
    BoundSpec settings;
    Value rate;
    Value decay;
  };

  Value Read(const Clock& clock, Value count) const {
    Value time = clock.counts_batches ? Now(kStepName) : count;
    if (clock.stride != 1) time = time * static_cast<double>(clock.stride);
    if (clock.offset != 0) time = time + static_cast<double>(clock.offset);
    return clock.period == 1 ? time : time / static_cast<double>(clock.period);
  }

  // A step whose gradients are not finite changes nothing.
  void Assign(const std::string& name, Value value) {
    const Value old = Now(name);
    update_.next[name] = finite_ && !value.Is(old) ? Select(finite_, value, old) : Cast(value, old.dtype());
  }

  void Unscale(const LossScale& loss_scale) {
    const Value scale = Now(kLossScaleName);
    Value zero_if_finite = scale.algebra().Constant(0, DType::kFloat32);
    for (auto& [name, gradient] : gradients_) {
      zero_if_finite = zero_if_finite + Sum(gradient.values * 0);
      gradient.values = gradient.values / scale;
    }
    if (loss_scale.growth_steps == 0) return;
    finite_ = Equal(zero_if_finite, 0);
    const Value good_steps = Now(kGoodStepsName) + 1;
    const Value grows = LessOrEqual(static_cast<double>(loss_scale.growth_steps), good_steps);
    const Value grown = scale * loss_scale.growth_factor;
    const Value can_grow = And(grows, Equal(grown * 0, 0));
    update_.next[std::string(kLossScaleName)] =
        Where(finite_, Where(can_grow, grown, scale), Max(scale * loss_scale.backoff_factor, loss_scale.minimum));
    update_.next[std::string(kGoodStepsName)] = Where(And(finite_, Not(grows)), good_steps, 0);
  }

  void UpdateOptimizer(const Optimizer& optimizer) {
    const Value count = Now(CountName(optimizer));
    StepState step{.parameters = {}, .count = count, .updates = count, .applies = {}};
    std::vector<const Parameter*> parameters;
    for (const Group& group : optimizer.groups) {
      for (const size_t index : group.parameters) {
        const Parameter& parameter = *parameters.emplace_back(&run_.parameters[index]);
        Moving& moving = step.parameters.emplace_back(ToFloat(Now(parameter.name)), gradients_.at(parameter.name));
        for (const auto& [slot, tensor] : parameter.slots) moving.slots[slot] = Now(SlotName(parameter, slot));
        for (const SlotSpec& slot : SlotsOf(optimizer, group, parameter.value.shape())) {
          if (slot.dtype == DType::kUnknown) moving.slots[slot.name] = ToFloat(moving.slots[slot.name]);
        }
      }
    }

    ApplySteps(optimizer, StepEntry::Phase::kBeforeRule, step);
    AdvanceSharedState(optimizer, step);
    auto moving = step.parameters.begin();
    for (const Group& group : optimizer.groups) {
      if (const auto end = group.rate.known_before) {
        const Value is_known = Less(Read(group.clock, count), static_cast<double>(*end));
        update_.rates_are_known = update_.rates_are_known ? And(update_.rates_are_known, is_known) : is_known;
      }
      const GroupNow now = NumbersOf(group, count);
      update_.rates.push_back(now.rate);
      for (const size_t index : group.parameters) ApplyGroup(group, now, run_.parameters[index], step, *moving++);
    }
    ApplySteps(optimizer, StepEntry::Phase::kAfterRule, step);

    for (size_t i = 0; i < parameters.size(); ++i) {
      const Parameter& parameter = *parameters[i];
      Value weight = step.parameters[i].weight;
      if (const auto& constraint = parameter.constraint) {
        weight = FindEntry(Constraints(), constraint->kind)
                     ->apply(BoundSpec::Of(count.algebra(), parameter.name, *constraint), weight);
      }
      Assign(parameter.name, weight);
      for (const auto& [slot, value] : step.parameters[i].slots) Assign(SlotName(parameter, slot), value);
    }
    if (run_.loss_scale && run_.loss_scale->count_skipped_steps) {
      update_.next[CountName(optimizer)] = count + 1;
    } else {
      Assign(CountName(optimizer), count + 1);
    }
  }

  static void ApplySteps(const Optimizer& optimizer, StepEntry::Phase phase, StepState& state) {
    for (const Spec& spec : optimizer.steps) {
      const StepEntry& entry = *FindEntry(Steps(), spec.kind);
      if (entry.phase == phase) entry.apply(BoundSpec::Of(state.count.algebra(), optimizer.name, spec), state);
    }
  }

  GroupNow NumbersOf(const Group& group, Value count) const {
    const Value time = Read(group.clock, count);
    GroupNow now{BoundSpec::Of(count.algebra(), group.name, group.rule),
                 ApplySchedules(group.rate, RateName(group), time),
                 group.decay ? ApplySchedules(group.decay->amount, DecayName(group), time) : Value()};
    for (const auto& [key, scheduled] : group.scheduled_settings)
      now.settings.hyperparameters[key] = ApplySchedules(scheduled, ScheduledSettingName(group, key), time);
    return now;
  }

  static Value IfApplied(const StepState& step, Value next, Value old) {
    return step.applies ? Select(step.applies, next, old) : next;
  }

  void AdvanceSharedState(const Optimizer& optimizer, const StepState& step) {
    shared_.clear();
    for (const SlotSpec& state : SharedStateOf(optimizer))
      shared_[state.name] = Now(StateName(optimizer.name, state.name));
    std::map<std::string, std::vector<RuleCall>> calls_by_rule;
    std::map<std::string, std::vector<const Parameter*>> weights_by_rule;
    auto moving = step.parameters.begin();
    for (const Group& group : optimizer.groups) {
      for (const size_t index : group.parameters) {
        if (const Moving& own = *moving++; group.rule.Has(kSharedState)) {
          weights_by_rule[group.rule.Text("name")].push_back(&run_.parameters[index]);
          calls_by_rule[group.rule.Text("name")].push_back(
              CallFor(group, NumbersOf(group, step.count), run_.parameters[index], step, own));
        }
      }
    }
    for (auto& [rule, calls] : calls_by_rule) {
      for (const auto& [key, next] : rules_.advance(calls))
        Assign(StateName(optimizer.name, key), IfApplied(step, shared_["next_" + key] = next, shared_.at(key)));
      for (size_t i = 0; i < calls.size() && calls[i].settings->kind == kTracedRule; ++i)
        carried_out_.emplace(weights_by_rule[rule][i], calls[i]);
    }
  }

  static SparseRows RowsOf(const Parameter& parameter, const Gradient& gradient) {
    return gradient.sum_rows ? parameter.sparse_rows.value_or(SparseRows{}) : SparseRows{};
  }

  static Value InUsedRows(const Gradient& gradient, bool frozen_elsewhere, Value next, Value old) {
    if (!frozen_elsewhere) return next;
    return Where(Greater(gradient.sum_rows(Where(Less(gradient.values, 0), 1, 1)), 0), next, old);
  }

  // After the weight decay.
  RuleCall CallFor(const Group& group, const GroupNow& now, const Parameter& parameter, const StepState& step,
                   const Moving& moving) const {
    const Gradient& gradient = moving.gradient;
    const SparseRows rows = RowsOf(parameter, gradient);
    RuleCall call{now.settings, now.rate, step.updates, moving.weight,
                  group.maximize ? -gradient.Dense() : gradient.Dense()};
    call.has_scheduled_settings = !group.scheduled_settings.empty();
    if (group.rule.Has(kSharedState)) call.shared = shared_;
    if (parameter.missed_updates != 0) call.count = call.count - static_cast<double>(parameter.missed_updates);
    if (rows.square_before_sum) {
      call.summed_squares = gradient.sum_rows(Square(gradient.values));
      call.summed_magnitudes = gradient.sum_rows(Abs(gradient.values));
    }
    for (const SlotSpec& slot : FindEntry(Rules(), group.rule.kind)->slots(group.rule, parameter.value.shape()))
      call.slots[slot.name] = moving.slots.at(slot.name);
    if (group.decay) {
      FindEntry(WeightDecays(), group.decay->kind)->apply(now.decay, now.rate, call.weight, call.gradient);
      call.weight = InUsedRows(gradient, rows.freeze_decay, call.weight, moving.weight);
    }
    return call;
  }

  void ApplyGroup(const Group& group, const GroupNow& now, const Parameter& parameter, const StepState& step,
                  Moving& moving) {
    const SparseRows rows = RowsOf(parameter, moving.gradient);
    RuleCall call = CallFor(group, now, parameter, step, moving);
    const Value decayed = call.weight;
    if (carried_out_.contains(&parameter)) {
      call = carried_out_.at(&parameter);
    } else {
      rules_.apply(call);
    }

    moving.weight =
        IfApplied(step, InUsedRows(moving.gradient, rows.freeze_weights, call.weight, decayed), moving.weight);
    for (const auto& [name, next] : call.slots) {
      Value& slot = moving.slots[name];
      slot = IfApplied(step, InUsedRows(moving.gradient, rows.freeze_slots, next, slot), slot);
    }
  }

  const Run& run_;
  const std::map<std::string, Value>& state_;
  std::map<std::string, Gradient> gradients_;
  const RuleRunner& rules_;
  std::map<std::string, Value> shared_;  // Of the present optimizer.
  std::map<const Parameter*, RuleCall> carried_out_;
  Value finite_;
  Update update_;
};

}  // namespace

std::vector<SlotSpec> SlotsOf(const Optimizer& optimizer, const Group& group, const Shape& weight) {
  std::vector<SlotSpec> slots = FindEntry(Rules(), group.rule.kind)->slots(group.rule, weight);
  for (const Spec& step : optimizer.steps) {
    const StepEntry& entry = *FindEntry(Steps(), step.kind);
    if (!entry.slot.empty()) slots.push_back({std::string(entry.slot), weight, 0, entry.slot_starts_as_weight});
  }
  return slots;
}

void StartFresh(Optimizer& optimizer, std::vector<Parameter>& parameters) {
  optimizer.count = 0;
  for (const SlotSpec& state : SharedStateOf(optimizer))
    optimizer.state[state.name] = state.Fresh(Tensor::Scalar(state.dtype, 0));
  for (const Group& group : optimizer.groups) {
    for (const size_t index : group.parameters) {
      Parameter& parameter = parameters[index];
      parameter.slots.clear();
      parameter.missed_updates = 0;
      for (const SlotSpec& slot : SlotsOf(optimizer, group, parameter.value.shape()))
        parameter.slots[slot.name] = slot.Fresh(parameter.value);
    }
  }
}

Update BuildUpdate(const Run& run, const std::map<std::string, Value>& state,
                   const std::map<std::string, Gradient>& gradients, const RuleRunner& rules) {
  return UpdateBuilder(run, state, gradients, rules).Build();
}

}  // namespace onnx_resume
