#include <absl/strings/str_join.h>

#include <iostream>

#include "converters/assemble/named_losses.h"
#include "converters/jaxpr/program.h"
#include "converters/keras/layers/layer_call.h"
#include "converters/keras/losses/losses.h"
#include "converters/keras/optimizer/classes.h"
#include "converters/optax/classes.h"
#include "converters/sources.h"
#include "converters/tensorflow/operators.h"
#include "converters/tensorflow/session.h"
#include "converters/torch/optimizer/classes.h"
#include "converters/torch/optimizer/schedulers.h"
#include "onnx_ext/expansion/expansions.h"
#include "optimizers/rules.h"
#include "optimizers/schedules.h"
#include "optimizers/spec_text.h"
#include "optimizers/steps.h"
#include "plugin/command/commands.h"

namespace onnx_resume::command {
namespace {

template <typename Entry, typename Describe>
void Table(std::string_view title, std::string_view second_column, const std::vector<Entry>& entries,
           Describe describe) {
  std::cout << "\n## " << title << "\n\n| Name | " << second_column << " |\n|---|---|\n";
  for (const Entry& entry : entries)
    std::cout << "| `" << entry.name << "` | " << std::invoke(describe, entry) << " |\n";
}

template <typename Entry>
void List(std::string_view title, const std::vector<Entry>& entries, std::string_view remark = {}) {
  std::cout << "\n## " << title << "\n\n" << EntryNames(entries) << ".\n";
  if (!remark.empty()) std::cout << '\n' << remark << '\n';
}

std::string SettingsText(const DeclaredSettings& settings) {
  return absl::StrJoin(settings, ", ", [](std::string* text, const DeclaredSetting& each) { *text += TextOf(each); });
}

// What an entry does, and then its settings.
template <typename Entry>
auto WithSettings(std::string_view Entry::* text) {
  return [=](const Entry& entry) {
    return absl::StrCat(entry.*text, entry.settings.empty() ? "" : ".<br>", SettingsText(entry.settings));
  };
}

std::string KindOf(const StockClass& type) { return absl::StrCat("`", type.fixed.kind, "`"); }

std::string RuleAndGenerations(const keras::OptimizerClass& type) {
  const auto name = [](std::string* text, keras::Generation generation) { *text += keras::NameOf(generation); };
  return absl::StrCat(KindOf(type), ", in ", type.addons ? "Addons" : absl::StrJoin(type.generations, ", ", name));
}

}  // namespace

void Support() {
  std::cout << "# What is supported\n\n`onnx-resume support` prints this page from the program's own tables.\n";
  std::vector<SourceEntry> sources;
  std::ranges::copy_if(Sources(), std::back_inserter(sources),
                       [](const SourceEntry& each) { return !each.written_by.empty(); });
  Table("Sources", "Written by", sources, &SourceEntry::written_by);
  Table("Optimizers", "Settings", Rules(), [](const RuleEntry& rule) { return SettingsText(rule.settings); });
  std::cout << "\nThese are the names of the update rules in a run file. Leaving out an optional setting selects a "
               "different formula. `custom` also has a number for each hyperparameter of [its "
               "function](c-interface.md#custom-optimizers). A class of the kind `momentum` becomes `sgd` if its "
               "momentum is 0.\n";
  Table("Clipping, accumulation and averaging", "Effect", Steps(), WithSettings(&StepEntry::effect));
  Table("Weight decay", "Effect, before the optimizer's update", WeightDecays(), &WeightDecayEntry::effect);
  Table("Constraints", "Effect, after everything else", Constraints(), WithSettings(&ConstraintEntry::effect));
  Table("Learning rate schedules", "Value, from the incoming value `L` and the count `n`", Schedules(),
        WithSettings(&ScheduleEntry::formula));
  std::cout << "\nEvery schedule also has " << SettingsText(ScheduleRange())
            << ". It applies to the counts from `start` and before `stop`, and counts from `start`.\n";
  Table("Keras optimizers", "Optimizer", keras::OptimizerClasses(), RuleAndGenerations);
  Table("Keras schedules", "Schedule", keras::ScheduleClasses(), KindOf);
  List("Keras layers", keras::Layers());
  List("Keras operations", keras::Operations(),
       "In Keras 2, the TensorFlow functions of the same meaning, except `tf.split` and `tf.einsum`.");
  List("Keras activations", keras::Activations());
  List("Keras losses", keras::Losses());
  Table("PyTorch optimizers", "Optimizer", torch::OptimizerClasses(),
        [](const torch::OptimizerClass& type) { return absl::StrCat(KindOf(type), ", from `", type.module, "`"); });
  List("PyTorch schedulers", torch::SchedulerClasses());
  std::cout << "\n## Schedules of transformers\n\n" << torch::NamedScheduleKinds() << ".\n";
  Table("PyTorch losses", "Short names", NamedLosses(),
        [](const NamedLoss& loss) { return absl::StrJoin(loss.short_names, ", "); });
  Table("TensorFlow 1 optimizers", "Optimizer", tf1::ApplyEntries(),
        [](const tf1::ApplyEntry& entry) { return absl::StrCat("`", entry.rule.kind, "`"); });
  std::cout << "\n## TensorFlow 1 operators\n\n" << absl::StrJoin(tf1::KnownOperators(), ", ") << ".\n";
  Table("Optax transformations", "Optimizer or transform", optax::Transformations(), KindOf);
  Table("Optax schedules", "Schedule", optax::ScheduleClasses(), KindOf);
  std::cout << "\n## JAX primitives\n\n" << absl::StrJoin(jaxpr::Primitives(), ", ") << ".\n";
  const std::vector<std::string_view> operators = DifferentiableOperators();
  std::cout << "\n## Operators with a gradient\n\n"
            << operators.size() << " operators: " << absl::StrJoin(operators, ", ")
            << ".\n\nAn `If` on data computes both branches, whose results must have one shape. What a `Loop` carries "
               "must keep its shape. Positions in a sequence must follow from constants and fixed sizes.\n";
}

}  // namespace onnx_resume::command
