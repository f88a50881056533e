#include "optimizers/validate.h"

#include "optimizers/schedules.h"
#include "optimizers/spec_json.h"
#include "tests/support/kernel_run.h"
#include "tests/support/tensors.h"

namespace onnx_resume::testing {
namespace {

Run SgdRun(const std::vector<Spec>& steps = {}) {
  return FreshRun({Tensor::Filled(DType::kFloat32, {3}, 1)}, {"g", {"sgd"}, {0.1}}, steps);
}

TEST_CASE("A schedule's formula is computed in double precision, and a malformed one is refused") {
  const auto at = [](const char* terms, int64_t count) {
    return ValueAt({2, {{"formula", {{"terms", terms}}}}}, count);
  };
  CHECK(at("count;number 10;remainder 0 1", (int64_t{1} << 40) + 1) == 14);
  for (const char* terms : {"", "count;add 0", "count;add 0 1", "count;neg 0 x", "count;lgamma 0", "number x"})
    CHECK_FALSE(Attempt([&] { return at(terms, 0); }).ok());
}

void CheckRefused(const Run& run, std::string_view cause) {
  const absl::Status status = Attempt([&] { ValidateRun(run); });
  INFO(status);
  CHECK(status.message().find(cause) != std::string_view::npos);
}

TEST_CASE("A run whose settings no formula can take is refused with the cause") {
  Run run = SgdRun();
  REQUIRE_NOTHROW(ValidateRun(run));
  Group& group = run.optimizers[0].groups[0];

  SECTION("Muon on a vector") {
    group.rule = {"muon", {{"momentum", 0.9}, {"iterations", int64_t{5}}, {"a", 1.0}, {"b", 1.0}, {"c", 1.0}}};
    CheckRefused(run, "muon updates only matrices");
  }
  SECTION("Muon without end") {
    group.rule = {"muon", {{"iterations", int64_t{101}}}};
    CheckRefused(run, "'iterations' of muon is 101");
  }
  SECTION("An axis that the weight lacks") {
    for (const double axis : {1.0, -2.0, 0.5, 1e300}) {
      run.parameters[0].constraint = {"unit_norm", {{"axes", std::vector{axis}}}};
      CheckRefused(run, "names the axis");
    }
  }
  SECTION("An empty table") {
    group.rate.schedules = {{"table", {{"values", std::vector<double>()}}}};
    CheckRefused(run, "the length of 'values' of table is 0");
  }
  SECTION("A period of no steps") {
    CheckRefused(SgdRun({{"accumulate", {{"batches", int64_t{0}}}}}), "'batches' of accumulate is 0");
    CheckRefused(SgdRun({{"lookahead", {{"period", int64_t{0}}}}}), "'period' of lookahead is 0");
    group.clock.period = 0;
    CheckRefused(run, "the period of the clock");
  }
  SECTION("A setting that is missing, misspelt, of another type or none of the choices") {
    for (const auto& [text, cause] : std::map<std::string, std::string>{
             {R"({"kind": "adagrad"})", "'epsilon' of adagrad is missing"},
             {R"({"kind": "adagrad", "epsilon": 1, "rate_decy": 1})", "adagrad has no setting 'rate_decy'"},
             {R"({"kind": "adagrad", "epsilon": "1"})", "'epsilon' of adagrad is 1, but its type is number"},
             {R"({"kind": "adagrad", "epsilon": 1, "epsilon_at": "raw"})", "must be one of outside, inside"},
             {R"({"kind": "momentum", "momentum": 1, "nesterov": 1})", "its type is flag"},
             {R"({"kind": "custom", "name": "", "slots": "", "function": "", "own": true})", "'own' of custom"}}) {
      group.rule = SpecFromJson(Json::parse(text));
      CheckRefused(run, cause);
    }
  }
  SECTION("A schedule for a setting that the rule lacks") {
    group.scheduled_settings["beta1"] = {0.9};
    CheckRefused(run, "'beta1' has a schedule");
  }
  SECTION("A clock that would overflow") {
    run.step = group.clock.stride = int64_t{1} << 40;
    CheckRefused(run, "the stride of the clock");
  }
  SECTION("A count out of range") {
    run.optimizers[0].count = -1;
    CheckRefused(run, "the count of");
    run.step = INT64_MAX;
    CheckRefused(run, "the step is");
  }
}

TEST_CASE("A setting is read as it is declared, or not at all") {
  const Spec spec = SpecFromJson(Json::parse(R"({"kind": "ramp", "steps": 4, "from": 0, "to": 1.0, "start": 2.0})"));
  CHECK(spec.Number("steps") == 4);
  CHECK(spec.Integer("start") == 2);
  CHECK(spec.Number("power") == 1);
  CHECK(spec.Text("shape") == "line");
  CHECK_FALSE(spec.Has("momentum"));
  CHECK_THROWS_AS(spec.Number("momentum"), std::logic_error);
  CHECK_THROWS_AS(spec.Number("start"), std::logic_error);
  CHECK_THROWS_AS(spec.Integer("stop"), std::logic_error);
  CHECK_THROWS_AS(spec.Has("stpes"), std::logic_error);
  CHECK_THROWS_AS(spec.Is("endless", 1.0), std::logic_error);
}

}  // namespace
}  // namespace onnx_resume::testing
