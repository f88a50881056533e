#include "converters/convert.h"
#include "converters/keras/optimizer/classes.h"
#include "converters/optax/classes.h"
#include "converters/torch/config.h"
#include "converters/torch/optimizer/classes.h"
#include "converters/torch/optimizer/schedulers.h"
#include "optimizers/rules.h"
#include "optimizers/schedules.h"
#include "optimizers/spec_text.h"
#include "optimizers/steps.h"
#include "tests/support/tensors.h"

namespace onnx_resume::testing {
namespace {

// A value that is not the default. Numbers are whole, as counts of steps must be, and differ with `seed`.
Setting UnusualValue(const DeclaredSetting& declared, int seed) {
  if (!declared.choices.empty()) return std::string(declared.choices[1]);
  if (std::holds_alternative<bool>(declared.value)) return true;
  if (std::holds_alternative<int64_t>(declared.value)) return int64_t{seed};
  if (std::holds_alternative<double>(declared.value)) return static_cast<double>(seed);
  return std::vector<double>{1.0 * seed, 2.0 * seed};
}

Spec WithEveryArgument(const StockClass& type) {
  Spec spec = type.fixed;
  for (int seed = 2; const Argument& argument : type.arguments) {
    if (const DeclaredSetting* declared = FindDeclared(spec.kind, argument.ours))
      spec.settings[std::string(argument.ours)] = UnusualValue(*declared, seed++);
  }
  return spec;
}

template <typename Row>
void CheckReadsBack(const std::vector<Row>& table) {
  for (const StockClass& type : table) {
    CAPTURE(type.name);
    const Spec spec = WithEveryArgument(type);
    ValidateSettings(spec);
    CHECK(type.Unexpressed(spec).empty());
    double written_rate = 1;
    double read_rate = 0;
    Config config(type.Write(spec, &written_rate));
    CHECK(type.Read(config, &read_rate) == spec);
    CHECK(read_rate == 1);
    config.Finish();
  }
}

TEST_CASE("Every row of every dialect reads back what it writes") {
  CheckReadsBack(keras::OptimizerClasses());
  CheckReadsBack(keras::ScheduleClasses());
  CheckReadsBack(keras::StepOptions(keras::Generation::kKeras3));
  CheckReadsBack(torch::OptimizerClasses());
  CheckReadsBack(torch::ClippingFunctions());
  CheckReadsBack(optax::Transformations());
  CheckReadsBack(optax::ScheduleClasses());
  // These are read from the state that their arguments give.
  for (const torch::SchedulerClass& type : torch::SchedulerClasses()) {
    if (type.fixed.kind.empty()) continue;
    CAPTURE(type.name);
    Recipe recipe{{.rule = {"sgd"}, .rate = {0.5, {WithEveryArgument(type)}}}};
    const Json chain = torch::WriteConfig(recipe).at("chain");
    CHECK(TextMember(chain.back(), "name").ends_with(type.name));
    Scheduled read = torch::ReadConfig(chain).group.rate;
    read.schedules.at(0).settings.erase("double_scalars");
    CHECK(read.base == 0.5);
    CHECK(TextOf(WithDefaults(read.schedules[0])) == TextOf(WithDefaults(recipe.group.rate.schedules[0])));
  }
}

// Null if the dialect refuses, or says that it differs.
Json WrittenExactly(const ConfigDialect& dialect, const Spec& spec) {
  // Under a schedule it matters whether a momentum holds the rate.
  Recipe recipe{{.rule = {"sgd"}, .rate = {0.5, {{"exponential", {{"steps", 1.0}, {"factor", 0.5}}}}}}};
  if (FindEntry(Rules(), spec.kind)) recipe.group.rule = spec;
  if (FindEntry(Schedules(), spec.kind)) recipe.group.rate.schedules = {spec};
  if (FindEntry(Steps(), spec.kind)) recipe.steps = {spec};
  const auto config = Attempt([&] { return dialect.write(recipe); });
  return config.ok() && recipe.differences.empty() ? *config : Json();
}

// Changes one setting at a time, from each Spec that some class has exactly.
template <typename Row>
int CheckNothingIsDropped(const std::vector<Row>& table) {
  // Rounding, what the backend decides, and what matters only beside another setting.
  const std::set<std::string_view> immaterial = {"double_scalars", "by_reciprocal", "x_from", "amsgrad_of"};
  int checked = 0;
  for (const StockClass& type : table) {
    const Spec spec = WithEveryArgument(type);
    for (const ConfigDialect& dialect : ConfigDialects()) {
      const Json exact = spec.kind.empty() ? Json() : WrittenExactly(dialect, spec);
      for (const DeclaredSetting& declared : exact.is_null() ? DeclaredSettings() : SettingsOf(spec.kind)) {
        Spec changed = spec;
        const Setting unusual = UnusualValue(declared, 50);
        changed.settings[std::string(declared.name)] = spec.Is(declared.name, unusual) ? declared.value : unusual;
        if (immaterial.contains(declared.name) || (declared.name == "staircase" && spec.Number("steps") == 1) ||
            (declared.name == "rate_in_buffer" && !spec.Has("momentum")) ||
            (declared.name == "epsilon_at" && spec.Is("epsilon", 0.0)))
          continue;
        CAPTURE(dialect.name, TextOf(spec), declared.name);
        CHECK(WrittenExactly(dialect, changed) != exact);
        ++checked;
      }
    }
  }
  return checked;
}

TEST_CASE("No dialect drops a setting without saying so") {
  CHECK(CheckNothingIsDropped(keras::OptimizerClasses()) > 100);
  CHECK(CheckNothingIsDropped(keras::ScheduleClasses()) > 50);
  CHECK(CheckNothingIsDropped(keras::StepOptions(keras::Generation::kKeras3)) > 10);
  CHECK(CheckNothingIsDropped(torch::OptimizerClasses()) > 50);
  CHECK(CheckNothingIsDropped(torch::SchedulerClasses()) > 50);
  CHECK(CheckNothingIsDropped(optax::Transformations()) > 50);
}

TEST_CASE("A staircase that XLA takes a step late is not written as torch's") {
  Recipe recipe{{.rule = {"sgd"},
                 .rate = UnderXla({1, {{"exponential", {{"steps", 41.0}, {"factor", 0.5}, {"staircase", true}}}}})}};
  REQUIRE(ValueAt(recipe.group.rate, 41) == 1);
  torch::WriteConfig(recipe);
  CHECK(recipe.differences.size() == 1);
}

}  // namespace
}  // namespace onnx_resume::testing
