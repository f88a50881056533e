#include "optimizers/validate.h"

#include "tests/support/kernel_run.h"
#include "tests/support/tensors.h"

namespace onnx_resume::testing {
namespace {

Run SgdRun(const std::vector<Spec>& steps = {}) {
  return FreshRun({Tensor::Filled(DType::kFloat32, {3}, 1)}, {"g", {"sgd"}, {0.1}}, steps);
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
    group.rule = {"muon"};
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
    group.rate.schedules = {{"table"}};
    CheckRefused(run, "table of rates is empty");
  }
  SECTION("A period of no steps") {
    CheckRefused(SgdRun({{"accumulate"}}), "'batches' of accumulate is 0");
    CheckRefused(SgdRun({{"lookahead"}}), "'period' of lookahead is 0");
    group.clock.period = 0;
    CheckRefused(run, "the period of the clock");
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

}  // namespace
}  // namespace onnx_resume::testing
