#include "optimizers/run.h"

#include <absl/numeric/int128.h>
#include <absl/strings/str_cat.h>

#include <algorithm>

namespace onnx_resume {

void Run::Conclude(const std::string& fact) {
  if (std::ranges::count(evidence, fact) == 0) evidence.push_back(fact);
}

void Run::Ask(const OpenQuestion& question) {
  if (std::ranges::count(questions, question) == 0) questions.push_back(question);
}

void Run::Assume(const std::string& assumption) {
  if (std::ranges::find(assumptions, assumption) == assumptions.end()) assumptions.push_back(assumption);
}

std::string SlotName(const Parameter& parameter, std::string_view slot) {
  return absl::StrCat(parameter.name, "/", slot);
}
std::string StateName(std::string_view owner, std::string_view key) { return absl::StrCat(owner, "/state/", key); }
std::string CountName(const Optimizer& optimizer) { return optimizer.name + "/count"; }
std::string RateName(const Group& group) { return group.name + "/learning_rate"; }
std::string DecayName(const Group& group) { return group.name + "/weight_decay"; }
std::string ScheduledSettingName(const Group& group, std::string_view key) {
  return absl::StrCat(group.name, "/", key);
}

std::vector<size_t> TrainedParameters(const Run& run) {
  std::vector<size_t> trained;
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Group& group : optimizer.groups)
      trained.insert(trained.end(), group.parameters.begin(), group.parameters.end());
  }
  std::ranges::sort(trained);
  return trained;
}

int64_t ScheduleCount(const Run& run, const Optimizer& optimizer, const Group& group) {
  const Clock& clock = group.clock;
  const absl::int128 counter = clock.counts_batches ? run.step : optimizer.count;
  return static_cast<int64_t>((counter * clock.stride + clock.offset) / clock.period);
}

std::string ScheduleName(std::string_view scheduled, size_t position) { return absl::StrCat(scheduled, "/", position); }

std::string SettingName(std::string_view owner, const Spec& spec, std::string_view key) {
  return absl::StrCat(owner, "/", spec.kind, "/", key);
}

std::vector<NamedTensor> SharedState(const Run& run) {
  std::vector<NamedTensor> state;
  const auto add = [&](const auto& owner) {
    for (const auto& [key, tensor] : owner.state) state.push_back({StateName(owner.name, key), tensor});
  };
  for (const Optimizer& optimizer : run.optimizers) {
    add(optimizer);
    std::ranges::for_each(optimizer.groups, add);
  }
  return state;
}

std::vector<NamedTensor> OptimizerState(const Run& run) {
  std::vector<NamedTensor> state = SharedState(run);
  const auto add_counter = [&](std::string_view name, int64_t value) {
    state.push_back({std::string(name), Tensor::FromInts({}, {&value, 1})});
  };
  add_counter(kStepName, run.step);
  for (const Optimizer& optimizer : run.optimizers) add_counter(CountName(optimizer), optimizer.count);
  if (run.loss_scale) {
    state.push_back({std::string(kLossScaleName), Tensor::Scalar(DType::kFloat32, run.loss_scale->scale)});
    if (run.loss_scale->growth_steps > 0) add_counter(kGoodStepsName, run.loss_scale->good_steps);
  }
  for (const Parameter& parameter : run.parameters) {
    for (const auto& [slot, tensor] : parameter.slots) state.push_back({SlotName(parameter, slot), tensor});
  }
  return state;
}

void ForEachHyperparameter(Run& run, absl::FunctionRef<void(const std::string&, double&)> visit) {
  const auto visit_spec = [&](const std::string& owner, Spec& spec) {
    for (auto& [key, setting] : spec.settings) {
      if (auto* number = std::get_if<double>(&setting)) visit(SettingName(owner, spec, key), *number);
    }
  };
  const auto visit_scheduled = [&](const std::string& name, Scheduled& scheduled) {
    visit(name, scheduled.base);
    for (size_t i = 0; i < scheduled.schedules.size(); ++i) visit_spec(ScheduleName(name, i), scheduled.schedules[i]);
  };
  for (Optimizer& optimizer : run.optimizers) {
    for (Spec& step : optimizer.steps) visit_spec(optimizer.name, step);
    for (Group& group : optimizer.groups) {
      visit_spec(group.name, group.rule);
      visit_scheduled(RateName(group), group.rate);
      if (group.decay) visit_scheduled(DecayName(group), group.decay->amount);
      for (auto& [key, scheduled] : group.scheduled_settings)
        visit_scheduled(ScheduledSettingName(group, key), scheduled);
    }
  }
  for (Parameter& parameter : run.parameters) {
    if (parameter.constraint) visit_spec(parameter.name, *parameter.constraint);
  }
}

}  // namespace onnx_resume
