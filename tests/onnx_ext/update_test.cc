// Each rule is written once. Here its two forms, ONNX nodes on ONNX Runtime and the Eigen kernel, are held together.
#include "onnx_ext/lower/step_model.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/build_model.h"
#include "onnx_ext/run/checksums.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/run_file.h"
#include "optimizers/schedules.h"
#include "plugin/trainer/session.h"
#include "plugin/trainer/trainer.h"
#include "tests/support/kernel_run.h"
#include "tests/support/tensors.h"

namespace onnx_resume::testing {
namespace {

class Dice {
 public:
  explicit Dice(unsigned seed) : random(seed) {}

  bool Flip() { return random() % 2 == 0; }
  double Between(double low, double high) { return RandomTensor({}, random, low, high).Item(); }
  template <typename List>
  auto Pick(const List& list) {
    return list[random() % list.size()];
  }

  // Values for the settings of every kind, of which this one keeps its own.
  Spec AnySpec(std::string_view kind) {
    Spec spec{std::string(kind)};
    for (const char* key :
         {"beta1", "beta2", "rho", "factor", "peak_factor", "step_size", "warmup_share", "rate", "max"})
      spec.settings[key] = Between(0.6, 0.95);
    for (const char* key :
         {"epsilon", "epsilon1", "epsilon2", "l1", "l2", "l2_shrinkage", "beta", "alpha", "end", "min"})
      spec.settings[key] = Between(0.005, 0.02);
    for (const char* key : {"momentum", "dampening", "weight_decay", "rate_scale", "rms_rate", "warmup_target"}) {
      if (Flip() || (key == kind || kind == "muon" || kind == "ema")) spec.settings[key] = Between(0.1, 0.8);
    }
    for (const char* key : {"nesterov", "rate_in_buffer", "amsgrad", "centered", "trust_ratio", "staircase", "cycle",
                            "restart_at_first_update", "double_scalars", "averaged", "absolute_rate", "uncapped",
                            "plain_decay", "fades_each_step"})
      spec.settings[key] = Flip();
    if (Flip()) spec.settings["least_factored"] = 3.0;
    const std::vector<std::string> places = kind == "adamax"                         ? Strings{"max", "denominator"}
                                            : kind == "adagrad" || kind == "rmsprop" ? Strings{"inside", "outside"}
                                            : kind == "adafactor"                    ? Strings{"square", "floor"}
                                                                                     : Strings{"raw", "corrected"};
    spec.settings.insert({{"epsilon_at", Pick(places)},
                          {"amsgrad_of", Pick(Strings{"raw", "corrected"})},
                          {"x_from", Pick(Strings{"old_z", "new_z"})},
                          {"terms", "count;number 3;remainder 0 1;cos 2;lt 0 1;abs 3;where 4 1 5"},
                          {"initial_accumulator", 0.1},
                          {"initial_rate", 0.05},
                          {"lambda", 0.1},
                          {"shrink", 0.5},
                          {"grow", 1.2},
                          {"from", 0.3},
                          {"to", 0.8},
                          {"shape", Pick(Strings{"line", "cosine", "square_root", "restarts"})},
                          {"half_waves", 1.5},
                          {"growth", int64_t{2}},
                          {"rising", 0.4},
                          {"peak", 0.1},
                          {"threshold", 4.2},
                          {"momentum_decay", Between(0.004, 1)},
                          {"rate_power", -0.5},
                          {"beta2_decay", -0.8},
                          {"clip_threshold", 0.9},
                          {"iterations", int64_t{3}},
                          {"a", 1.5},
                          {"b", -0.5},
                          {"c", 0.1},
                          {"warmup_steps", 3.0},
                          {"steps", 5.0},
                          {"power", 2.0},
                          {"period_factor", 1.5},
                          {"limit", Between(0.3, 2)},
                          {"batches", int64_t{2}},
                          {"period", int64_t{3}},
                          {"overwrite_every", int64_t{3}},
                          {"boundaries", std::vector{2.0, 4.0}},
                          {"values", std::vector{0.02, 0.07}},
                          {"axes", std::vector{0.0}}});
    if (kind == "averaged_sgd") spec.settings["start"] = 0.0;
    std::erase_if(spec.settings, [&](const auto& setting) { return !FindDeclared(kind, setting.first); });
    return spec;
  }

  std::mt19937 random;
};

Run AnyRun(std::string_view rule, Dice& dice) {
  std::vector<Tensor> weights;
  for (const Shape& shape :
       rule == "muon" ? std::vector<Shape>{{3, 5}, {70, 9}} : std::vector<Shape>{{1}, {5}, {2, 3, 4}, {70, 9}}) {
    weights.push_back(RandomTensor(shape, dice.random));
  }
  Group group{"", dice.AnySpec(rule), {0.05}};
  if (dice.Flip()) group.rate.schedules.push_back(dice.AnySpec(dice.Pick(Schedules()).name));
  if (dice.Flip()) group.decay = {std::string(dice.Pick(WeightDecays()).name), {0.1}};
  group.maximize = dice.Flip();
  if (dice.Flip()) group.clock = {.counts_batches = dice.Flip(), .offset = 1, .period = 2};
  if (dice.Flip() && group.rule.Has("beta1")) group.scheduled_settings["beta1"] = {0.9, {dice.AnySpec("ramp")}};
  std::vector<Spec> steps;
  for (const StepEntry& step : Steps()) {
    if (dice.Flip() && dice.Flip()) steps.push_back(dice.AnySpec(step.name));
  }
  Run run = FreshRun(weights, group, steps);
  if (dice.Flip()) run.loss_scale = {.scale = 2, .growth_steps = 2, .count_skipped_steps = dice.Flip()};
  if (dice.Flip()) run.parameters[1].constraint = dice.AnySpec(dice.Pick(Constraints()).name);
  return run;
}

void CompareForms(const Run& run, Dice& dice) {
  Network network(run.parameters);
  const Model file = BuildRunModel(run, network);
  ValidateTraining(file);
  TrainingStep step = LowerStep(file, {});
  const Model lowered = StepModel(step);
  const auto session = Session::Create(lowered, 1);
  KernelRun kernel(run, 2);

  std::vector<Tensor> inputs(step.data.size());
  for (const TrainingStep::State& state : step.state) inputs.push_back(state.saved);
  for (int batch = 0; batch < 8; ++batch) {
    for (size_t i = 0; i < step.data.size(); ++i) {
      const bool overflows = run.loss_scale && batch == 4 && i == 1;
      inputs[i] = overflows ? Tensor::Filled(DType::kFloat32, step.data[i].shape(), INFINITY)
                            : RandomTensor(step.data[i].shape(), dice.random);
      kernel.Set(lowered.graph.inputs[i].name, inputs[i]);
    }
    kernel.Step();
    const std::vector<Tensor> next = session->Run(inputs);
    for (size_t i = 0; i < next.size(); ++i) {
      CAPTURE(batch, step.state[i].name);
      REQUIRE(Gap(kernel.Get(step.state[i].name), next[i]) < 2e-5);
      inputs[step.data.size() + i] = Tensor::FromDoubles(next[i].dtype(), next[i].shape(), next[i].ToDoubles());
    }
  }
  CHECK(Gap(kernel.Get("w1"), run.parameters[1].value) > 1e-4);
}

TEST_CASE("ONNX nodes and the Eigen kernel compute the same update") {
  for (unsigned seed = 0; const RuleEntry& rule : Rules()) {
    for (int trial = 0; trial < 12 && rule.name != "custom" && rule.name != "traced"; ++trial) {
      CAPTURE(rule.name, seed);
      Dice dice(seed++);
      CompareForms(AnyRun(rule.name, dice), dice);
    }
  }
}

TEST_CASE("A Run comes back from its file, with its tensors inside or beside it") {
  Dice dice(3);
  const std::filesystem::path folder =
      std::filesystem::temp_directory_path() / absl::StrCat("onnx-resume-test-", std::random_device()());
  create_directory(folder);
  for (const uint64_t inline_limit : {uint64_t{0}, uint64_t{0}, kInlineLimit}) {
    const Run run = FreshRun({RandomTensor({40, 50}, dice.random)},
                             {"", dice.AnySpec("rmsprop"), {0.1, {dice.AnySpec("cosine")}}}, {dice.AnySpec("ema")});
    Network network(run.parameters);
    WriteModel(BuildRunModel(run, network), folder / "run.onnx", {inline_limit});
    const Run read = DescribeRun(ReadModel(folder / "run.onnx"));
    CHECK(RunToJson(read) == RunToJson(run));
    CHECK(Gap(read.parameters[0].slots.at("average"), run.parameters[0].value) == 0);
    // The data of the earlier save is gone.
    CHECK(std::distance(std::filesystem::directory_iterator(folder), {}) == (inline_limit == 0 ? 2 : 1));
  }
  remove_all(folder);
}

TEST_CASE("State of any shape and type, of a weight, a group or an optimizer, lasts through a file and a step") {
  Dice dice(4);
  Run run = FreshRun({RandomTensor({2, 3}, dice.random)}, {"", dice.AnySpec("adam"), {0.1}}, {});
  run.loss_scale = {.scale = 2, .growth_steps = 2};
  run.optimizers[0].groups[0].rate.known_before = 100;
  const Tensor beyond_floats = Tensor::FromInts({2, 1}, Ints{(int64_t{1} << 60) + 1, -3});
  run.parameters[0].slots["seen"] = beyond_floats;
  run.optimizers[0].groups[0].state["flags"] = Tensor::Filled(DType::kBool, {5}, 1);
  run.optimizers[0].state["basis"] = RandomTensor({4, 4}, dice.random).Cast(DType::kBFloat16);

  Network network(run.parameters);
  const auto trainer = Trainer::Create(BuildRunModel(run, network), {.takes_gradients = true});
  REQUIRE(trainer->Step(std::vector{RandomTensor({2, 3}, dice.random)}).refusal.ok());
  const Model file = ParseModel(SerializeModel(Sealed(trainer->model())));
  VerifyChecksums(file);
  const Run read = DescribeRun(file);

  CHECK(read.step == run.step + 1);
  CHECK(read.parameters[0].slots.at("seen").ToInts() == beyond_floats.ToInts());
  CHECK(TypeText(read.optimizers[0].groups[0].state.at("flags")) == "bool[5]");
  CHECK(read.optimizers[0].state.at("basis").Checksum() == run.optimizers[0].state.at("basis").Checksum());
  // A framework's optimizer would leave that state behind.
  CHECK_THROWS_AS(RequireRulesSayAll(file, read), Refusal);
}

}  // namespace
}  // namespace onnx_resume::testing
