#include "converters/name_schedule.h"

#include <absl/strings/str_join.h>

#include "converters/keras/optimizer/convert.h"
#include "converters/optax/config.h"
#include "converters/torch/optimizer/scheduler_call.h"
#include "converters/torch/stock_layout.h"
#include "optimizers/spec_text.h"

namespace onnx_resume {
namespace {

// As `convert` would write it for the source's framework. Null unless that is exact.
Json CallInDialect(const std::string& framework, const Scheduled& scheduled) {
  Recipe recipe{{.rule = {"sgd"}, .rate = scheduled}};
  Json call;
  if (framework == "optax") {
    call = optax::WriteConfig(recipe).at("chain").back().at("kwargs").at("learning_rate");
  } else if (framework == "keras" || framework == "tensorflow") {
    Json rate = keras::WriteConfig(recipe, keras::Generation::kKeras3).at("config").at("learning_rate");
    if (!rate.is_object()) return {};
    rate.at("config").erase("name");
    call = Call(TextMember(rate, "class_name"), rate["config"]);
  }
  return recipe.differences.empty() && call.is_object() ? call : Json();
}

std::string InOurWords(const Scheduled& scheduled) {
  const Spec& first = scheduled.schedules.at(0);
  if (first.kind == "formula") return "a formula traced from the source's code";
  return first.kind == "table" ? "a table of values computed by the source's code" : TextOf(scheduled);
}

}  // namespace

ScheduleNames::ScheduleNames(const Run& run) : run_(run) {
  if (run.optimizers.size() != 1) return;
  const std::vector<Group>& groups = run.optimizers[0].groups;
  size_t next = 0;
  for (const Json& optimizer : Member(run.source.layout, "optimizers")) {
    const Json& options = Member(optimizer, "param_groups");
    for (size_t index = 0; index < options.size() && next < groups.size(); ++index, ++next) {
      std::vector<std::string> calls;
      for (const Json& state : Member(optimizer, "schedulers"))
        calls.push_back(CallText(torch::CallOfScheduler(state, options.at(index), index)));
      const std::string text = absl::StrJoin(calls, ", ");
      if (torch::HasPlateau(Member(optimizer, "schedulers"))) under_plateau_.insert(&groups[next]);
      if (!text.empty() && (!run.source.settings_edited || FollowsMetrics(groups[next])))
        from_layout_[&groups[next]] = text;
    }
  }
}

ScheduleOrigin ScheduleNames::Of(const Group& group, const Scheduled& scheduled) const {
  const bool is_rate = &scheduled == &group.rate;
  const bool is_in_layout = is_rate && from_layout_.contains(&group);
  if (is_in_layout && FollowsMetrics(group)) return {from_layout_.at(&group), run_.step};
  // A loop or a callback may have set it to anything before.
  if (scheduled.schedules.empty()) return {"", run_.step};
  if (const std::optional<ScheduleOrigin> noted = NotedOrigin(scheduled, run_.source)) return *noted;
  if (is_in_layout) return {from_layout_.at(&group)};
  const Json call = Attempt([&] { return CallInDialect(run_.source.framework, scheduled); }).value_or(Json());
  return {call.is_null() ? InOurWords(scheduled) : CallText(call)};
}

}  // namespace onnx_resume
