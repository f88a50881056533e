#include "converters/torch/optimizer/timing.h"

#include <algorithm>
#include <cmath>

#include "base/refusal.h"
#include "converters/config/schedule_origin.h"
#include "converters/torch/optimizer/scheduler_call.h"
#include "converters/torch/optimizer/schedulers.h"
#include "optimizers/schedules.h"

namespace onnx_resume::torch {
namespace {

using enum Curve::Kind;

constexpr const char* kScheduleRemedy =
    "Give it with --schedule, such as linear:warmup=100,total=5000; or keep the current learning rate with --schedule "
    "hold.";

// torch's cosine falls from wherever the rate is to the minimum, and only then rises to its own peak again.
void FitCosine(Scheduled& rate, int64_t position, double stored) {
  Spec again = rate.schedules[0];
  const int64_t period = std::max<int64_t>(WholeSteps(again.Number("steps")), 1);
  const int64_t trough = (position + period - 1) / (2 * period) * 2 * period + period;
  const double floor = again.Number("to");
  rate.schedules[0].settings["from"] =
      floor + (stored / rate.base - floor) * (1 - floor) / (ValueAt(rate, position) / rate.base - floor);
  rate.schedules[0] = Confined(rate.schedules[0], 0, trough + 1);
  again.settings["lead"] = static_cast<double>(trough + 1);
  rate.schedules.push_back(Confined(again, trough + 1));
}

class Scheduling {
 public:
  Scheduling(StoredOptimizer& stored, const Checkpoint& checkpoint, const ExportOptions& options,
             const Progress& progress, Run& run)
      : stored_(stored), checkpoint_(checkpoint), options_(options), progress_(progress), run_(run) {}

  void Apply(const Json& schedule, std::span<Group> groups) {
    if (TextMember(schedule, "name") == "hold") return stored_.schedulers.clear();
    if (stored_.library_scheduler && (schedule.is_null() || TextMember(schedule, "name") == "saved"))
      return FollowLibrary(groups);
    if (schedule.is_null() && stored_.schedulers.empty()) return RequireUnscheduled();
    const Json saved = SavedState();
    position_ =
        saved.is_null() ? progress_.batches.value_or(0) / options_.steps_per_epoch.value_or(1) : PositionOf(saved);
    if (schedule.is_null() && Member(saved, "T_cur").is_number_float()) TakeFractionalEpochs(saved);
    std::vector<Curve> curves = schedule.is_null() ? Read(saved) : Given(schedule, saved.is_null());
    if (std::ranges::count(curves, kUnknown, &Curve::kind) > 0) {
      AskForSchedule(
          "The checkpoint does not hold the scheduler's formula, as with LambdaLR, transformers' schedules, CyclicLR's "
          "scale_fn, a custom class, or several that take turns.");
      run_.questions.back().leaves_state_unread = true;
      return;
    }
    if (schedule.is_null() && DumpJson(saved).find("\"step_ratio\"") != std::string::npos)
      AskForSchedule("Does CyclicLR have a scale_fn, which it does not save?", "CyclicLR has no scale_fn.");
    if (DumpJson(saved).find("\"patience\"") != std::string::npos && schedule.is_null()) {
      run_.Conclude("ReduceLROnPlateau resumes only in PyTorch, since it needs your metrics.");
    }
    const Json live_call = Member(saved, "_call");
    for (Json& state : stored_.schedulers) {
      for (const char* key : {"_rates", "_momenta", "_known_steps", "_formulas", "_call"}) state.erase(key);
    }
    if (curves[0].kind == kHolds) return;
    const Json bare = SavedState();
    const Clock clock =
        options_.fresh_optimizer ? Clock{true, 0, ticks_ > 1 ? 1 : options_.steps_per_epoch.value_or(1)} : FindClock();
    for (size_t i = 0; i < groups.size(); ++i) {
      const Scheduled as_made = curves[i].rate;
      if (!options_.fresh_optimizer) Fit(curves[i], groups[i].rate.base, /*set_by_hand=*/saved.is_null());
      groups[i].rate = curves[i].rate;
      const Json call = !schedule.is_null()    ? CallOfNamedSchedule(schedule)
                        : !live_call.is_null() ? live_call
                                               : CallOfScheduler(bare, stored_.groups[i], i);
      NoteOrigin(groups[i].rate, {CallText(call), groups[i].rate == as_made ? 0 : run_.step}, run_.source);
      groups[i].clock = clock;
      if (const auto& momentum = curves[i].momentum) {
        RequireMomentum(*momentum, groups[i], saved, stored_.groups[i]);
        groups[i].scheduled_settings[groups[i].rule.Has("beta1") ? "beta1" : "momentum"] = *momentum;
      }
    }
  }

 private:
  Json SavedState() const {
    if (stored_.schedulers.empty()) return {};
    return stored_.schedulers.size() == 1 ? stored_.schedulers[0] : Json{{"_schedulers", stored_.schedulers}};
  }

  void FollowLibrary(std::span<Group> groups) {
    run_.step = progress_.batches.value_or(0);
    const std::optional<int64_t> updates = progress_.exact ? progress_.batches : std::nullopt;
    const auto read = Attempt([&] { return stored_.library_scheduler({stored_.groups, updates, options_, run_}); });
    if (options_.fresh_optimizer) run_.step = 0;
    if (!read.ok() && !absl::IsUnimplemented(read.status())) Refuse(read.status());
    if (!read.ok()) {
      AskForSchedule(absl::StrCat("Its schedule is not supported: ", read.status().message()));
      run_.questions.back().leaves_state_unread = true;
      return;
    }
    Clock clock = read->clock;
    if (options_.fresh_optimizer && !clock.counts_batches) clock.offset = 0;
    Json bases = Json::array();
    for (size_t i = 0; i < read->rates.size(); ++i) {
      groups[i].rate = read->rates[i];
      NoteOrigin(groups[i].rate, read->origin, run_.source);
      groups[i].clock = clock;
      if (read->rates[i].schedules.empty() && read->momenta.empty()) continue;
      bases.push_back(*stored_.groups[i].emplace("initial_lr", read->rates[i].base).first);
      if (read->momenta.empty()) continue;
      RequireMomentum(read->momenta.at(i), groups[i], Json(), stored_.groups[i]);
      groups[i].scheduled_settings[groups[i].rule.Has("beta1") ? "beta1" : "momentum"] = read->momenta[i];
    }
    if (!bases.empty()) StandInLambda(bases);
  }

  // What `import` writes for a schedule that is none of torch's classes.
  void StandInLambda(const Json& bases) {
    stored_.schedulers = {
        {{"base_lrs", bases}, {"last_epoch", position_}, {"lr_lambdas", std::vector<Json>(bases.size())}}};
  }

  bool AtBase() const {
    return std::ranges::all_of(stored_.groups, [](const Json& group) {
      return !group.contains("initial_lr") || group["initial_lr"] == group["lr"];
    });
  }

  void AskForSchedule(const std::string& text, const std::string& plain_answer = "") const {
    run_.Ask({text + " Give its schedule, or 'hold' to keep the current learning rate.",
              "schedule",
              {"KIND:KEY=VALUE,..."},
              plain_answer,
              plain_answer.empty()});
  }

  void RequireUnscheduled() const {
    if (!stored_.groups[0].contains("initial_lr") && AtBase())
      return AskForSchedule("Did it set the learning rate by hand?", "The learning rate is constant.");
    if (options_.fresh_optimizer && AtBase()) return;
    AskForSchedule(options_.live ? "A scheduler is on the optimizer. Pass it as `scheduler`. Or else:"
                                 : "A scheduler was on the optimizer, but its state is not in the checkpoint.");
  }

  // Where its momentum is 0, SGD passes over its buffer, and no rule of ours does.
  static void RequireMomentum(const Scheduled& momentum, const Group& group, const Json& state, const Json& options) {
    const Json& least = options.contains("base_momentum") ? options["base_momentum"] : Member(state, "base_momentums");
    const bool reaches_zero =
        momentum.base == 0 || least == 0 || (least.is_array() && std::ranges::count(least, Json(0)) > 0);
    if (!group.rule.Has("beta1") && (reaches_zero || !group.rule.Has("momentum"))) {
      Refuse(
          Unsupported("the scheduler takes the momentum to 0, where PyTorch stops updating its buffer. Give it a "
                      "base_momentum above 0; or keep the present settings with --schedule hold."));
    }
  }

  // As after scheduler.step(epoch + batch / batches).
  void TakeFractionalEpochs(const Json& state) {
    const double within = state["T_cur"];
    const double done = state["T_mult"] > 1 ? (state["T_i"].get<double>() - state["T_0"].get<double>()) /
                                                  (state["T_mult"].get<double>() - 1)
                                            : static_cast<double>(position_) - std::floor(within);
    if (!options_.steps_per_epoch)
      Refuse(Invalid(
          "the scheduler is stepped with fractions of an epoch. Give an epoch's length with --steps-per-epoch."));
    ticks_ = *options_.steps_per_epoch;
    position_ = WholeSteps(std::round((done + within) * static_cast<double>(ticks_)));
    stored_.schedulers[0]["_ticks"] = ticks_;
  }

  std::vector<Curve> Read(const Json& state) const {
    std::vector<Curve> curves;
    for (size_t i = 0; i < stored_.groups.size(); ++i)
      curves.push_back(ReadScheduler(state, stored_.groups[i], i, ticks_));
    return curves;
  }

  std::vector<Curve> Given(const Json& schedule, bool unscheduled) {
    const Json& peak = Member(Member(schedule, "kwargs"), "lr");
    const double first_rate = stored_.groups[0].at("lr");
    if (unscheduled && position_ > 0 && peak.is_null() && !stored_.groups[0].contains("initial_lr") &&
        !options_.fresh_optimizer) {
      Refuse(
          Invalid("the checkpoint does not hold the schedule's peak learning rate. Add it to --schedule, as in "
                  "cosine:warmup=100,total=5000,lr=6e-4."));
    }
    Json bases = Json::array();
    for (Json& group : stored_.groups) {
      if (peak.is_number())
        group["initial_lr"] = peak.get<double>() * (first_rate == 0 ? 1 : group["lr"].get<double>() / first_rate);
      bases.push_back(*group.emplace("initial_lr", Json(group["lr"])).first);
    }
    Json call = schedule;
    call["kwargs"].erase("lr");
    if (const Json state = At(TextMember(call, "name"), [&] { return NewSchedulerState(call, stored_.groups); });
        !state.is_null()) {
      stored_.schedulers = {state};
      std::vector<Curve> curves = Read(state);
      for (Curve& curve : curves) curve.kind = kSets;
      return curves;
    }
    StandInLambda(bases);
    std::vector<Curve> curves;
    for (const Json& base : bases) curves.push_back({kSets, {base.get<double>(), NamedSchedule(schedule, bases[0])}});
    return curves;
  }

  void Fit(Curve& curve, double rate, bool set_by_hand) const {
    // A loop that sets the rate does so just before an update, so the stored one is that of the last.
    if (IsAt(curve.rate, position_, rate) || (set_by_hand && (position_ == 0 || IsAt(curve.rate, position_ - 1, rate))))
      return;
    const double expected = ValueAt(curve.rate, position_);
    if (curve.kind == kMultiplies && expected != 0) curve.rate.base *= rate / expected;
    if (curve.kind == kCosine) FitCosine(curve.rate, position_, rate);
    if (!IsAt(curve.rate, position_, rate)) {
      Refuse(Invalid("after ", position_, " steps the schedule gives the learning rate ", expected,
                     ", but the checkpoint has ", rate,
                     ". So that is not the run's schedule, or CyclicLR has a scale_fn. ", kScheduleRemedy));
    }
    run_.Conclude(
        "The learning rate differs from what the scheduler alone would give. The scheduler resumes from the saved "
        "learning rate.");
    if (options_.schedule.is_null())
      AskForSchedule("Does the training loop also change the learning rate, in addition to the scheduler?",
                     "Only the scheduler changes the learning rate.");
  }

  Clock FindClock() {
    if (ticks_ > 1) return Following(1);
    if (options_.steps_per_epoch) return ByEpoch(*options_.steps_per_epoch);
    if (!progress_.batches) {
      const bool counts_epochs = checkpoint_.epoch && position_ > 0 && std::abs(*checkpoint_.epoch - position_) <= 1;
      run_.step = std::max(run_.step, position_);
      return counts_epochs ? AskForPace(absl::StrCat(*checkpoint_.epoch, " epochs")) : AskIfEveryBatch();
    }
    const int64_t batches = *progress_.batches;
    const int64_t ahead = position_ - batches;
    const bool is_skipping = ahead > 0 && ahead < batches && !checkpoint_.scaler.is_null();
    if (is_skipping || (ahead == 0 && (progress_.exact || checkpoint_.is_lightning || checkpoint_.trainer)))
      return Following(1);
    // The loop's own count may begin at 0.
    if (!progress_.exact && (ahead == 0 || ahead == 1)) return AskIfEveryBatch();
    if (ahead < 0 && checkpoint_.steps_per_epoch) {
      // Lightning saves after the scheduler's step, so one that is behind has a `frequency`.
      const int64_t length = *checkpoint_.steps_per_epoch;
      if (batches / length != position_)
        return AskForPace(absl::StrCat(batches / length, " epochs of ", length, " updates"));
      run_.Conclude(absl::StrCat("The scheduler is stepped once in an epoch of ", length, " batches."));
      run_.Ask(
          {"Is the scheduler stepped before an epoch's end, as with a `frequency` of steps? A run cannot follow that.",
           "schedule",
           {"hold"},
           "The scheduler is stepped at the end of each epoch."});
      return {true, 0, length};
    }
    if (batches < 2 || ahead < 0 || position_ % batches != 0) return AskForPace(absl::StrCat(batches, " updates"));
    run_.Conclude(absl::StrCat("The scheduler is stepped ", position_ / batches,
                               " times for each update, as it has been so far."));
    return Following(position_ / batches);
  }

  Clock Following(int64_t stride) const { return {!checkpoint_.trainer, position_ - run_.step * stride, 1, stride}; }

  Clock AskIfEveryBatch() const {
    run_.Ask({"Was the scheduler stepped less often than after every update, as once in an epoch of N?",
              "steps-per-epoch",
              {"N"},
              "The scheduler is stepped after every update, and before the checkpoint is saved."});
    return Following(1);
  }

  Clock AskForPace(const std::string& span) const {
    const bool may_count_from_one = !progress_.exact && progress_.batches == position_ + 1 && !options_.live;
    run_.Ask(
        {absl::StrCat("The scheduler was stepped ", position_, " times in ", span,
                      ". How many updates lie between two of its steps? With 1, a step that is due is taken first.",
                      may_count_from_one ? " If the loop's count is that of the next step, use --ignore-key." : ""),
         "steps-per-epoch",
         {"N"},
         "",
         true});
    return Following(1);
  }

  Clock ByEpoch(int64_t length) {
    // Skipped steps and loops that count from 0 leave the count short.
    const bool may_be_short = !progress_.exact || !checkpoint_.scaler.is_null();
    if (!progress_.batches && length > 1) {
      run_.Ask(
          {"Was it saved within an epoch, or before the scheduler's step? Then save its count of batches as `step`.",
           "",
           {},
           "The checkpoint was saved at the end of an epoch, after the scheduler's step."});
    }
    if (may_be_short && (!progress_.batches || run_.step / length + 1 == position_))
      run_.step = std::max(run_.step, position_ * length);
    const int64_t behind = run_.step / length - position_;
    if (behind == 1 && run_.step % length == 0) {
      run_.Conclude("The checkpoint was saved just before the scheduler's step, so the run takes that step first.");
    } else if (behind != 0 && length == 1) {
      return Following(1);
    } else if (behind != 0) {
      Refuse(Invalid("with epochs of ", length, " steps, ", run_.step, " updates make ", run_.step / length,
                     " epochs, but the scheduler was stepped ", position_, " times. Check --steps-per-epoch."));
    }
    return {true, 0, length};
  }

  StoredOptimizer& stored_;
  const Checkpoint& checkpoint_;
  const ExportOptions& options_;
  const Progress& progress_;
  Run& run_;
  int64_t position_ = 0;
  int64_t ticks_ = 1;
};

}  // namespace

Progress ProgressOf(const Checkpoint& checkpoint, std::optional<int64_t> updates) {
  if (!updates) return {checkpoint.batches};
  // A GradScaler skips a few steps, which only the loop counts.
  constexpr int64_t kSkipsAtFirst = 20;
  const int64_t skipped = checkpoint.batches.value_or(0) - *updates;
  const bool plausible = !checkpoint.scaler.is_null() && !checkpoint.trainer && skipped > 0 &&
                         skipped < std::min(*updates, kSkipsAtFirst + *updates / 100);
  return {*updates + (plausible ? skipped : 0), !plausible};
}

void AddSchedules(StoredOptimizer& stored, const Json& schedule, const Checkpoint& checkpoint,
                  const ExportOptions& options, const Progress& progress, std::span<Group> groups, Run& run) {
  Scheduling(stored, checkpoint, options, progress, run).Apply(schedule, groups);
}

}  // namespace onnx_resume::torch
