#include "converters/reschedule.h"

#include <ranges>

#include "base/folder.h"
#include "converters/name_schedule.h"
#include "converters/torch/optimizer/schedulers.h"
#include "converters/torch/stock_layout.h"
#include "onnx_ext/lower/forward_part.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/adopt.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/run_file.h"
#include "optimizers/custom_rule.h"
#include "optimizers/schedules.h"

namespace onnx_resume {
namespace {

class Rescheduler {
 public:
  explicit Rescheduler(Run& run) : run_(run) {
    for (Optimizer& optimizer : run.optimizers) {
      for (Group& group : optimizer.groups) groups_.push_back({&optimizer, &group});
    }
  }

  // Of the first group, for the next update.
  double PresentRate() const { return Present(groups_.at(0), groups_[0].group->rate); }

  // The schedule keeps its shape.
  void ScaleTo(double rate) {
    const double present = PresentRate();
    if (present == 0 && !groups_[0].group->rate.schedules.empty())
      Refuse(Invalid(
          "the schedule has come to 0, so no factor gives that learning rate. Give a new schedule too, or 'hold'."));
    const ScheduleNames names(run_);
    for (const auto& [optimizer, group] : groups_) {
      if (present == 0 && group->rate != Scheduled{}) RefuseWithoutRatio();
      Scheduled& own = group->rate;
      if (own.schedules.empty()) {
        own.base = present == 0 ? rate : rate * (own.base / present);
      } else {
        const std::string call = names.Of(*group, own).call;
        own.schedules.push_back(torch::Ramp(rate / present, rate / present, 1));
        NoteOrigin(own, {absl::StrCat(call, " times ", rate / present), run_.step}, run_.source);
      }
    }
  }

  void Hold() {
    for (const Place& place : groups_) {
      place.group->rate = {Present(place, place.group->rate)};
      HoldOtherSettings(place);
    }
  }

  // It counts from the run's first update. `peak` is that of the first group, and the others keep their ratio to it.
  void Replace(Json call, std::optional<double> peak, int64_t period) {
    if (const Json& own = Member(Member(call, "kwargs"), "lr"); own.is_number() && !peak) peak = own.get<double>();
    call["kwargs"].erase("lr");
    const Peak first = PeakOf(groups_.at(0));
    Json options = Json::array();
    for (const Place& place : groups_) {
      const auto [own, is_stated] = PeakOf(place);
      if (!peak && !is_stated)
        Refuse(Invalid("the old schedule does not show which learning rate the new one should peak at. Give it too."));
      if (peak && first.rate == 0 && own != 0) RefuseWithoutRatio();
      const double base = !peak ? own : first.rate == 0 ? *peak : *peak * (own / first.rate);
      options.push_back({{"lr", base}, {"initial_lr", base}});
    }
    const Json state = At(TextMember(call, "name"), [&] { return torch::NewSchedulerState(call, options); });
    for (size_t i = 0; const Place& place : groups_) {
      HoldOtherSettings(place);
      place.group->clock = {.period = period};
      place.group->rate = state.is_null() ? Scheduled{options[i]["lr"], torch::NamedSchedule(call, options[0]["lr"])}
                                          : RateUnder(state, options[i], i);
      NoteOrigin(place.group->rate, {CallText(torch::CallOfNamedSchedule(call)), run_.step}, run_.source);
      ++i;
    }
  }

 private:
  struct Place {
    Optimizer* optimizer;
    Group* group;
  };

  struct Peak {
    double rate;
    bool is_stated;
  };

  // The rate that the schedule was made with, as scaled since. One that starts from 0, or lists its values, states
  // none.
  Peak PeakOf(const Place& place) const {
    const Scheduled& rate = place.group->rate;
    double stated = rate.base;
    for (const Spec& each : rate.schedules) {
      if (each.kind == "ramp" && each == torch::Ramp(each.Number("from"), each.Number("from"), 1))
        stated *= each.Number("from");
    }
    double highest = Present(place, rate);
    for (int64_t count = 0; count < rate.known_before.value_or(1 << 24); count += 1 + count / 4)
      highest = std::max(highest, ValueAt(rate, count));
    const bool is_reached = highest <= stated * 1.001 && highest >= stated / 2;
    return {is_reached ? stated : highest, is_reached};
  }

  [[noreturn]] static void RefuseWithoutRatio() {
    Refuse(
        Invalid("the first parameter group's learning rate is 0, so the others have no ratio to it. Change them in "
                "your framework."));
  }

  static Scheduled RateUnder(const Json& state, const Json& options, size_t index) {
    const torch::Curve curve = torch::ReadScheduler(state, options, index);
    if (curve.momentum || curve.kind == torch::Curve::Kind::kHolds || curve.kind == torch::Curve::Kind::kUnknown)
      Refuse(Unsupported("a new schedule must set the learning rate alone, from the step. Use another."));
    return curve.rate;
  }

  double Present(const Place& place, const Scheduled& scheduled) const {
    return ValueAt(scheduled, ScheduleCount(run_, *place.optimizer, *place.group));
  }

  // They went with the old schedule's clock.
  void HoldOtherSettings(const Place& place) {
    Group& group = *place.group;
    for (const auto& [key, scheduled] : std::exchange(group.scheduled_settings, {})) {
      group.rule.settings[key] = Present(place, scheduled);
      run_.source.settings_edited = true;
      run_.Conclude(absl::StrCat("`", key, "` followed the old schedule, and stays at its present value."));
    }
    if (!group.decay || group.decay->amount.schedules.empty()) return;
    group.decay->amount = {Present(place, group.decay->amount)};
    run_.Conclude("The weight decay followed a schedule, and stays at its present value.");
  }

  Run& run_;
  std::vector<Place> groups_;
};

void RequireRateIsRead(const Run& run) {
  const auto reads_rate = [](const Node& node) {
    return std::ranges::any_of(node.inputs, [](const std::string& name) { return name.starts_with("learning_rate"); });
  };
  for (const Group& group : run.optimizers | std::views::transform(&Optimizer::groups) | std::views::join) {
    const bool is_traced = group.rule.kind == kTracedRule && group.rule.Has("function");
    if (group.rule.kind == "rprop" ||
        (is_traced && std::ranges::none_of(ParseFunctionText(group.rule.Text("function")).nodes, reads_rate)))
      Refuse(
          Unsupported("the optimizer sets its own step sizes, so a new learning rate would change nothing. Change it "
                      "in your framework."));
  }
}

}  // namespace

bool AsksToReschedule(const std::filesystem::path& path, const Json& options) {
  if ((!IsGiven(Member(options, "schedule")) && !IsGiven(Member(options, "learning_rate"))) ||
      IsGiven(Member(options, "fresh_optimizer")))
    return false;
  const Bytes bytes = MapIfFile(path);
  const std::optional<ModelOutline> outline =
      LooksLikeOnnx(bytes.view()) ? OutlineOfFile(bytes, kStepName) : std::nullopt;
  return outline && outline->has_training;
}

Exported Rescheduled(const std::filesystem::path& path, Json options, bool as_keywords) {
  const Json given_rate = Member(options, "learning_rate");
  if (!given_rate.is_null() && !(given_rate.is_number() && given_rate >= 0 && given_rate <= 1e30))
    Refuse(Invalid("the learning rate must be a number from 0 to 1e30."));
  const std::optional<double> rate = given_rate.is_null() ? std::nullopt : std::optional(given_rate.get<double>());
  options.erase("learning_rate");
  for (const auto& [key, value] : options.items()) {
    if (!IsGiven(value) || key == "schedule" || key == "plain_loop" ||
        (key == "steps_per_epoch" && IsGiven(Member(options, "schedule"))))
      continue;
    Refuse(Invalid(OptionName(key, as_keywords),
                   " does not apply to a run file, in which only the learning rate and the schedule can change."));
  }
  const ExportOptions parsed = OptionsFromJson(options);
  const Model loaded = LoadVerified(path);
  return At(path.string(), [&] {
    const Model model = Adopted(loaded);
    Exported exported{DescribeRun(model), nullptr};
    Run& run = exported.run;
    RequireRulesSayAll(model, run);
    RequireRateIsRead(run);
    exported.network = NetworkOf(model, run);
    exported.network->metadata = model.metadata;
    KeepNoiseSettings(model, *exported.network);

    Rescheduler rescheduler(run);
    const double before = rescheduler.PresentRate();
    const std::string settings = SettingsText(run);
    const bool holds = TextMember(parsed.schedule, "name") == "hold";
    if (holds) rescheduler.Hold();
    if (parsed.schedule.is_null() || holds) {
      if (rate) rescheduler.ScaleTo(*rate);
    } else {
      rescheduler.Replace(parsed.schedule, rate, parsed.steps_per_epoch.value_or(1));
    }
    if (!parsed.schedule.is_null()) torch::ForgetSchedulers(run);
    run.source.settings_edited |= !holds && SettingsText(run) != settings;
    run.source.optimizer_config = nullptr;
    run.answers.push_back(
        absl::StrCat("At step ", run.step, " the learning rate was changed on purpose from ", before, " to ",
                     rescheduler.PresentRate(),
                     parsed.schedule.is_null() ? "" : ", and the schedule to " + CallText(parsed.schedule), "."));
    return exported;
  });
}

}  // namespace onnx_resume
