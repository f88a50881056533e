#include "converters/assemble/questions.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include <algorithm>

#include "base/refusal.h"
#include "converters/config/options.h"

namespace onnx_resume {
namespace {

constexpr size_t kMostValuesShown = 8;

// For a shell or for Python. Names come from files, so one that quotes would not hold is made a glob.
std::string Quoted(const std::string& value) {
  if (value == "N" || value == "True") return value;
  return "'" + absl::StrReplaceAll(value, {{"'", "?"}, {"\\", "?"}, {"\n", "?"}}) + "'";
}

std::string OptionText(const OpenQuestion& question, bool as_keyword) {
  Strings values;
  for (size_t i = 0; i < std::min(question.values.size(), kMostValuesShown); ++i)
    values.push_back(Quoted(question.values[i]));
  const std::string more = question.values.size() > values.size()
                               ? absl::StrCat(" and ", question.values.size() - values.size(), " more, or a glob")
                               : "";
  const std::string flag = "--" + question.option + " ";
  if (!as_keyword) return flag + absl::StrJoin(values, " " + flag) + more;
  const std::string list = absl::StrJoin(values, ", ");
  return absl::StrReplaceAll(question.option, {{"-", "_"}}) + "=" + (values.size() > 1 ? "[" + list + "]" : list) +
         more;
}

void RecordOptions(const ExportOptions& options, Run& run) {
  const auto record = [&](bool given, const auto&... words) {
    if (given) run.answers.push_back(absl::StrCat(words..., "."));
  };
  const double limit = options.clip_global_norm.value_or(-1);
  record(limit > 0, "The loop clips the gradients to a global norm of ", limit);
  record(limit == 0, "The loop does not clip gradients");
  record(options.loss_factor.has_value(), "The loop multiplies the loss by ", options.loss_factor.value_or(1));
  record(options.learning_rate.has_value(), "The learning rate is ", options.learning_rate.value_or(0));
  record(!options.feeds.empty(), "The loop feeds ", DumpJson(options.feeds));
  record(!options.schedule.is_null(), "The schedule is ", TextMember(options.schedule, "name"));
  record(options.steps_per_epoch.has_value(), "The scheduler steps once in ", options.steps_per_epoch.value_or(1),
         " updates");
  record(!options.param_names.empty(), "The optimizer's weights are listed by name");
  for (const auto& [patterns, meaning] :
       {std::pair(&options.freeze, "Frozen: "), std::pair(&options.train, "Trained: "),
        std::pair(&options.no_decay, "Without weight decay: "), std::pair(&options.padding_rows, "Padding rows: "),
        std::pair(&options.ignore_keys, "Left out: ")})
    record(!patterns->empty(), meaning, SomeOf(*patterns));
}

}  // namespace

std::string TextOf(const OpenQuestion& question, bool as_keyword) {
  return question.option.empty() ? question.text : question.text + "   " + OptionText(question, as_keyword);
}

void AskNothingOfNewRun(Run& run) {
  std::erase_if(run.questions, [](const OpenQuestion& question) { return !question.plain_answer.empty(); });
}

void SettleQuestions(const ExportOptions& options, Run& run) {
  if (!options.live) RecordOptions(options, run);
  const std::string plain_loop = options.as_keywords ? "plain_loop=True" : "--plain-loop";
  std::array<std::string, 2> lists;  // Of those with a plain answer, and of those without.
  for (const OpenQuestion& question : std::exchange(run.questions, {})) {
    if (options.live && !question.is_open_when_live) continue;
    if (options.plain_loop && !question.plain_answer.empty()) {
      run.answers.push_back(question.plain_answer);
    } else {
      absl::StrAppend(&lists[question.plain_answer.empty()], "\n    ", TextOf(question, options.as_keywords));
    }
  }
  if (lists[0].empty() && lists[1].empty()) return;
  std::string message = options.live ? "the export cannot see what your training loop does:"
                                     : "it does not record how its training loop ran:";
  if (!lists[0].empty())
    absl::StrAppend(&message, lists[0], "\n  Add ", plain_loop, " to answer no to the remaining questions.");
  if (!lists[1].empty()) absl::StrAppend(&message, "\n  ", plain_loop, " cannot answer:", lists[1]);
  Refuse(Invalid(message));
}

}  // namespace onnx_resume
