// The Run: the one neutral description of a stopped run. Every source becomes one, and every target is made from one.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "optimizers/source.h"
#include "optimizers/spec.h"

namespace onnx_resume {

// A number that may follow the count: `base`, passed through each schedule in turn.
struct Scheduled {
  double base = 0;
  std::vector<Spec> schedules = {};
  std::optional<int64_t> known_before = {};  // From this count on, nothing says what the source would do.

  bool operator==(const Scheduled&) const = default;
};

struct WeightDecay {
  std::string kind;  // A row of WeightDecays().
  Scheduled amount;

  bool operator==(const WeightDecay&) const = default;
};

// How an embedding table is updated when its gradient comes as one row for each lookup.
struct SparseRows {
  bool square_before_sum = false;
  // What stays as it is in the rows that the batch did not look up.
  bool freeze_weights = false;
  bool freeze_slots = false;
  bool freeze_decay = false;

  bool operator==(const SparseRows&) const = default;
};

// Tensors of any shape and type, which belong to a weight, a group or an optimizer.
using StateTensors = std::map<std::string, Tensor>;

// The layout of a weight that is the same in every framework, as an embedding is.
inline constexpr std::string_view kTableLayout = "table";

struct Parameter {
  std::string name;
  Tensor value;
  StateTensors slots = {};
  std::optional<Spec> constraint = {};
  std::optional<SparseRows> sparse_rows = {};
  int64_t missed_updates = 0;  // How far the count that its rule sees is behind its optimizer's.
  std::string layout = {};     // What its axes mean, if its host has said so.
};

// The number that a group's schedules see: (counter * stride + offset) / period, rounded down.
struct Clock {
  bool counts_batches = false;  // The counter is the run's step, and otherwise the optimizer's count.
  int64_t offset = 0;
  int64_t period = 1;
  int64_t stride = 1;

  bool operator==(const Clock&) const = default;
};

// Parameters that share a rule, a rate and a weight decay.
struct Group {
  std::string name;
  Spec rule;
  Scheduled rate;
  std::optional<WeightDecay> decay = {};
  std::vector<size_t> parameters = {};                       // Indices into Run::parameters.
  std::map<std::string, Scheduled> scheduled_settings = {};  // They stand in for the rule's hyperparameters.
  Clock clock = {};
  bool maximize = false;
  StateTensors state = {};
};

// Groups that share a count and the steps around their rules, such as one global norm.
struct Optimizer {
  std::string name;
  int64_t count = 0;
  std::vector<Spec> steps = {};
  std::vector<Group> groups = {};
  StateTensors state = {};
};

struct LossScale {
  double scale = 1;
  int64_t growth_steps = 0;  // 0 for a static scale, under which no step is skipped.
  int64_t good_steps = 0;
  double minimum = 0;
  bool count_skipped_steps = false;
  double growth_factor = 2;
  double backoff_factor = 0.5;
};

// A condition that each step needs, such as that a branch goes the way that was traced.
struct Check {
  std::string name;
  std::string message;  // What it means when it fails, and the remedy.
};

// Something that changes the run, and that its source does not record.
struct OpenQuestion {
  std::string text;
  // The option that answers it, without its dashes, once for each of the values.
  std::string option = {};
  std::vector<std::string> values = {};
  // What holds if the loop did nothing beyond forward, backward and step. Empty if that does not settle it.
  std::string plain_answer = {};
  bool is_open_when_live = false;
  bool leaves_state_unread = false;

  bool operator==(const OpenQuestion&) const = default;
};

struct Run {
  int64_t step = 0;  // Batches seen.
  // Every weight of the model. One that is in no group is frozen, or is a statistic.
  std::vector<Parameter> parameters;
  std::vector<Optimizer> optimizers;
  std::optional<LossScale> loss_scale;
  Source source;
  // Another program has edited the nodes of the update, so the optimizers here may not be what the file does.
  bool update_edited = false;
  // Differences that no move can avoid, such as the random stream and rounding.
  std::vector<std::string> assumptions;
  std::vector<Check> checks = {};
  // What was compared with the live source at the export.
  std::vector<std::string> proved = {};
  // What the source shows without saying it, and what the user has said.
  std::vector<std::string> evidence = {};
  std::vector<std::string> answers = {};
  // No file is written while one is open.
  std::vector<OpenQuestion> questions = {};
  // Of a file without a manifest: for our name of a slot, its initializer's.
  std::map<std::string, std::string> stored_names = {};

  void Assume(const std::string& assumption);
  void Conclude(const std::string& fact);
  void Ask(const OpenQuestion& question);
};

// The names under which a graph holds a run's state and hyperparameters.
inline constexpr std::string_view kStepName = "step";
inline constexpr std::string_view kLossScaleName = "loss_scale/scale";
inline constexpr std::string_view kGoodStepsName = "loss_scale/good_steps";
std::string SlotName(const Parameter& parameter, std::string_view slot);
std::string StateName(std::string_view owner, std::string_view key);
std::string CountName(const Optimizer& optimizer);
std::string RateName(const Group& group);
std::string DecayName(const Group& group);
std::string ScheduledSettingName(const Group& group, std::string_view key);
std::string SettingName(std::string_view owner, const Spec& spec, std::string_view key);
std::string ScheduleName(std::string_view scheduled, size_t position);

// The indices of the parameters that are in some group, in order.
std::vector<size_t> TrainedParameters(const Run& run);

// What the group's clock shows before the next update.
int64_t ScheduleCount(const Run& run, const Optimizer& optimizer, const Group& group);

// The state of the optimizers and of their groups.
std::vector<NamedTensor> SharedState(const Run& run);

// All the state except the parameters themselves.
std::vector<NamedTensor> OptimizerState(const Run& run);

void ForEachHyperparameter(Run& run, absl::FunctionRef<void(const std::string& name, double& value)> visit);

}  // namespace onnx_resume
