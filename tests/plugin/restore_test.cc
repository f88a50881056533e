// The way into a host: its one list, the forms of its rules, and the layouts of its weights.
#include <catch2/generators/catch_generators.hpp>

#include "support/hosts.h"

namespace onnx_resume::testing {
namespace {

using Slots = std::vector<std::string>;

Spec Momentum(bool rate_in_buffer, double momentum = 0.9) {
  return {"momentum", {{"momentum", momentum}, {"rate_in_buffer", rate_in_buffer}}};
}
Spec RmsProp(bool rate_in_buffer) {
  return {"rmsprop", {{"rho", 0.9}, {"epsilon", 1e-3}, {"momentum", 0.5}, {"rate_in_buffer", rate_in_buffer}}};
}
Spec With(Spec spec, const std::string& key, Setting value) {
  spec.settings[key] = std::move(value);
  return spec;
}
Scheduled Warmup(double steps = 8) { return {0.1, {{"ramp", {{"steps", steps}, {"from", 0.25}, {"to", 1}}}}}; }

TEST_CASE("a host gets the state in the form of its own optimizer") {
  const Spec clip{"clip_global_norm", {{"limit", 1}}};
  const Spec adagrad{"adagrad", {{"epsilon", 0}}};
  const Scheduled as_polynomial{0.025, {{"polynomial", {{"steps", 8}, {"end", 0.1}, {"power", 1}}}}};
  const auto [in_run, in_host, slots] = GENERATE_COPY(table<Optimizer, Optimizer, Slots>({
      {OneGroup(Adam(), Warmup(), {}, {With(clip, "epsilon", 1e-6)}),
       OneGroup(Adam(), as_polynomial, {}, {clip}),
       {"m", "v"}},
      {OneGroup(With(Adam(), "double_scalars", true)), OneGroup(With(Adam(), "beta1", 0.9F)), {"m", "v"}},
      {OneGroup(Momentum(true)), OneGroup(Momentum(false)), {"momentum"}},
      {OneGroup(Momentum(false)), OneGroup(Momentum(true)), {"momentum"}},
      {OneGroup(RmsProp(true)), OneGroup(RmsProp(false)), {"v", "momentum"}},
      {OneGroup(With(With(adagrad, "epsilon_at", "inside"), "epsilon", 0.5)), OneGroup(adagrad), {"accumulator"}},
      {OneGroup(Adam(), {0.1}, {"rate_scaled", {0.5}}), OneGroup(Adam(), {0.1}, {"plain", {0.05}}), {"m", "v"}},
      {OneGroup({"sgd"}, {0.1}, {"coupled", {0.5}}),
       OneGroup(Momentum(false, 0), {0.1}, {"plain", {0.05}}),
       {"momentum"}},
      {OneGroup(Momentum(false, 0)), OneGroup({"sgd"}), {}},
  }));
  const Run run = Trained(in_run);
  Dense dense;
  Host host = dense.List(in_host, slots);
  RequireOk(host.Restore(run));
  CHECK(dense.step == 5);
  CHECK(GoOnAlike(run, Ok(host.Snapshot())));

  for (auto& [name, slot] : dense.w_slots) slot.setZero();
  const bool is_stateless = in_run.groups[0].rule.kind == "sgd" || slots.empty();
  CHECK(GoOnAlike(run, Ok(host.Snapshot())) == is_stateless);
}

TEST_CASE("a restore says how the host differs, and writes nothing") {
  const Optimizer adam = OneGroup(Adam());
  Optimizer frozen_bias = adam;
  frozen_bias.groups[0].weights = {"w"};
  Scheduled drops = Warmup();
  drops.schedules.push_back({"stairs", {{"boundaries", std::vector{70000.0}}, {"values", std::vector{0.1}}}});
  Optimizer slow_clock = OneGroup(Adam(), Warmup());
  slow_clock.groups[0].clock.period = 2;
  Optimizer cycles = adam;
  cycles.groups[0].scheduled_settings["beta1"] = {0.9, Warmup().schedules};
  const auto [in_run, in_host, cause] = GENERATE_COPY(table<Optimizer, Optimizer, std::string>({
      {OneGroup(With(Adam(), "epsilon_at", "raw")), adam,
       "`epsilon_at` of adam is raw in the run and corrected in the host"},
      {OneGroup(With(Adam(), "beta2", 0.999)), adam, "`beta2` of adam is 0.999 in the run and 0.99"},
      {OneGroup(With(Adam(), "amsgrad", true)), adam, "`amsgrad` of adam is true"},
      {OneGroup(Momentum(false)), adam, "the run has momentum, and the host adam"},
      {OneGroup(Adam(), {0.2}), adam, "the learning rate is 0.2 in the run and 0.1 in the host"},
      {OneGroup(Adam(), drops), OneGroup(Adam(), Warmup()), "the learning rate at step 70001 is 0.01"},
      {slow_clock, OneGroup(Adam(), Warmup()), "the learning rate is"},
      {cycles, adam, "`beta1` is"},
      {OneGroup(Adam(), {0.1}, {"coupled", {0.5}}), OneGroup(Adam(), {0.1}, {"rate_scaled", {0.5}}),
       "coupled in the run"},
      {adam, OneGroup(Adam(), {0.1}, {"plain", {0.5}}), "the weight decay is"},
      {OneGroup(Adam(), {0.1}, {}, {{"clip_norm", {{"limit", 1}}}}), adam,
       "the run has clip_norm(limit=1) and the host none"},
      {OneGroup(Momentum(true), Warmup()), OneGroup(Momentum(false), Warmup()), "`rate_in_buffer`"},
      {adam, frozen_bias, "b: only the run trains it"},
  }));
  Dense dense;
  RequireRefusal(dense.List(in_host, {}).Restore(Trained(in_run)), ONNX_RESUME_UNSUPPORTED, cause);
  CHECK((dense.step == 0 && dense.w == Dense().w));
}

TEST_CASE("a restore is never partial") {
  const Run run = Trained(OneGroup(Adam()));
  Dense dense;
  RequireRefusal(dense.List(OneGroup(Adam()), {}).Restore(run), ONNX_RESUME_INVALID,
                 "'w/m', which the host does not list");
  Host only_w(dense.step);
  only_w.Weight("w", dense.w).Optimizer({{{{"w"}, Adam(), {0.1}}}});
  RequireRefusal(only_w.Restore(run), ONNX_RESUME_INVALID, "no weight for the run's b");
  Host constant(dense.step);
  constant.Weight("w", std::as_const(dense.w));
  RequireRefusal(constant.Restore(run), ONNX_RESUME_INVALID, "const");
  CHECK(dense.w == Dense().w);
}

TEST_CASE("a restore follows the host's layout, names and types") {
  const Run run = Trained(OneGroup(Adam()));
  SECTION("the same names") {
    Dense dense;
    RequireOk(dense.List(OneGroup(Adam()), {"m", "v"}, "oi").Restore(run));
    CHECK(dense.w == ValueIn(run, "w").transpose());
    CHECK(dense.w_slots["v"] == ValueIn(run, "w/v").transpose());
  }
  SECTION("other names, in doubles") {
    std::array<Eigen::Matrix3d, 3> w = {};
    std::array<std::vector<double>, 3> b = {{{0, 0, 0}, {0, 0, 0}, {0, 0, 0}}};
    int64_t step = 0;
    const auto list = [&](const std::string& layout) {
      Host host(step);
      host.Weight("fc.bias", b[0]).Slot("m", b[1]).Slot("v", b[2]);
      host.Weight("fc.weight", w[0], layout).Slot("m", w[1]).Slot("v", w[2]);
      return host.Optimizer({{{{"fc.weight", "fc.bias"}, Adam(), {0.1}}}});
    };
    RequireRefusal(list("").Restore(run), ONNX_RESUME_INVALID, "Give its layout");
    RequireOk(list("oi").Restore(run));
    CHECK(w[1] == ValueIn(run, "w/m").transpose().cast<double>());
    CHECK(b[2][1] == ValueIn(run, "b/v")(1));
  }
}

TEST_CASE("a host gets the rows after a flatten in its own order") {
  const bool run_has_channels_first = GENERATE(true, false);
  const bool host_has_channels_first = GENERATE(true, false);
  const std::string model =
      ModelBytes(std::string(R"(net (float[batch, 1, 2, 1] x) => (float[batch, 1] output)
    <float[3, 1, 1, 1] kernel = {0, 0, 0}, float[1, 6] dense = {0, 0, 0, 0, 0, 0}> {
      image = Conv(x, kernel)
      bent = Tanh(image))") +
                 (run_has_channels_first ? " map = Relu(bent)" : " map = Transpose<perm = [0, 2, 3, 1]>(bent)") + R"(
      flat = Flatten(map)
      output = Gemm<transB = 1>(flat, dense)
    })");
  const auto rows = [](bool channels_first) {
    return channels_first ? std::vector<float>{10, 11, 20, 21, 30, 31} : std::vector<float>{10, 20, 30, 11, 21, 31};
  };
  std::vector<float> kernel = {1, 2, 3}, dense = rows(run_has_channels_first);
  int64_t step = 0;
  const Optimizer optimizer{{{{"kernel", "dense"}, {"sgd"}, {0.1}}}};
  Host source(step), host(step);
  source.Weight("kernel", Tensor(kernel.data(), {3, 1, 1, 1})).Weight("dense", Tensor(dense.data(), {1, 6}));
  const Run run = Ok(source.Optimizer(optimizer).GraphBytes(model, "mse").Snapshot());
  host.Weight("kernel", Tensor(kernel.data(), {1, 1, 1, 3}), "ssio")
      .Weight("dense", Tensor(dense.data(), {6, 1}), "io");
  RequireRefusal(host.Optimizer(optimizer).Restore(run), ONNX_RESUME_INVALID, "where the host has the channels");
  RequireOk(host.ChannelsFirst(host_has_channels_first).Restore(run));
  CHECK(dense == rows(host_has_channels_first));
}

TEST_CASE("layers of one shape under other names need a mapping") {
  Eigen::MatrixXf first = Noise(3, 3, 1), second = Noise(3, 3, 2), p = first, q = first;
  int64_t step = 0;
  const Run run = Ok(Host(step)
                         .Weight("first", first, "io")
                         .Weight("second", second, "io")
                         .Optimizer({{{{"first", "second"}, {"sgd"}, {0.1}}}})
                         .Snapshot());
  const Optimizer optimizer{{{{"p", "q"}, {"sgd"}, {0.1}}}};
  RequireRefusal(Host(step).Weight("p", p, "io").Weight("q", q, "io").Optimizer(optimizer).Restore(run),
                 ONNX_RESUME_INVALID, "ambiguous");
  RequireOk(Host(step).Weight("p", p, "io").InRunAs("second").Weight("q", q, "oi").Optimizer(optimizer).Restore(run));
  CHECK((p == second && q == first.transpose()));
}

TEST_CASE("a host that names its rules takes its settings from the run") {
  const Optimizer source =
      OneGroup(With(Momentum(true), "nesterov", true), {0.1}, {"rate_scaled", {0.3}}, {{"clip_value", {{"limit", 1}}}});
  const Run run = Trained(source);
  std::vector<Spec> implemented = {Adam(), {"momentum"}, {"plain"}};
  const Status refused = run.Adapt(implemented).status();
  RequireRefusal(refused, ONNX_RESUME_UNSUPPORTED, "the run has clip_value, which the host does not list");
  RequireRefusal(refused, ONNX_RESUME_UNSUPPORTED, "`nesterov` of momentum is true in the run and false in the host");

  implemented.insert(implemented.end(), {{"momentum", {{"nesterov", Any()}}}, {"clip_value"}});
  const Run adapted = Ok(run.Adapt(implemented));
  const Optimizer optimizer = Ok(adapted.Optimizers()).at(0);
  CHECK(!Ok(optimizer.groups.at(0).rule.Get<bool>("rate_in_buffer")));
  CHECK(optimizer.groups[0].weight_decay == WeightDecay{"plain", {0.3 * 0.1}});
  CHECK(ValueIn(adapted, "w/momentum").isApprox(ValueIn(run, "w/momentum") * -10));
  CHECK(GoOnAlike(run, adapted));

  Dense dense;
  Host host = dense.List(optimizer, {"momentum"});
  RequireOk(host.Restore(adapted));
  CHECK(GoOnAlike(run, Ok(host.Snapshot())));

  const Run scheduled = Trained(OneGroup(Adam(), Warmup()));
  RequireRefusal(scheduled.Adapt({{"adam"}}).status(), ONNX_RESUME_UNSUPPORTED, "ramp");
  Ok(scheduled.Adapt({{"adam"}, {"ramp"}}));
  Ok(scheduled.Adapt({{"adam"}, {"any_schedule"}}));
  RequireRefusal(scheduled.Adapt({{"adamw"}}).status(), ONNX_RESUME_INVALID, "'adamw' is no kind");
}

TEST_CASE("several optimizers keep their own counts") {
  Dense dense, restored;
  std::array<int64_t, 2> counts = {7, 3}, restored_counts = {};
  const auto list = [](Dense& own, std::array<int64_t, 2>* own_counts) {
    Host host(own.step);
    host.Weight("w", own.w).Weight("b", own.b).Optimizer({{{{"w"}, {"sgd"}, Warmup(20)}}});
    if (own_counts) host.State("count", (*own_counts)[0]);
    host.Optimizer({.groups = {{{"b"}, {"sgd"}, Warmup(10)}}, .name = "critic"});
    if (own_counts) host.State("count", (*own_counts)[1]);
    return host;
  };
  dense.step = 9;
  const Run run = Stepped(Ok(list(dense, &counts).Snapshot()), 2);
  CHECK(std::abs(Ok(run.LearningRate("critic")) - 0.1 * (0.25 + 0.75 * 0.5)) < 1e-8);
  RequireRefusal(list(restored, nullptr).Restore(run), ONNX_RESUME_INVALID, "List the \"count\" of each");
  RequireOk(list(restored, &restored_counts).Restore(run));
  CHECK((restored.step == 11 && restored_counts == std::array<int64_t, 2>{9, 5}));
}

}  // namespace
}  // namespace onnx_resume::testing
