// Typed calls to list, run, lower and convert, and what they make of bad arguments.
#include <catch2/generators/catch_generators.hpp>
#include <fstream>

#include "support/hosts.h"

namespace onnx_resume::testing {
namespace {

// It reads the matrix as PyTorch has it, and its own values are of no use.
std::string OutputsFirstModel() {
  return ModelBytes(R"(dense (float[batch, 3] x) => (float[batch, 3] output)
    <float[3, 3] w = {0, 0, 0, 0, 0, 0, 0, 0, 0}, float[3] b = {0, 0, 0}> { output = Gemm<transB = 1>(x, w, b) })");
}

TEST_CASE("a run lists what its host has described") {
  const Scheduled cosine{0.1, {{"cosine", {{"steps", 10}}}}};
  Optimizer optimizer{{{{"w"}, Adam(), cosine, {"rate_scaled", {0.2}}}, {{"b"}, {"sgd"}, {0.5}}},
                      {{"clip_norm", {{"limit", 3}}}}};
  optimizer.groups[0].scheduled_settings["beta1"] = {0.9, cosine.schedules};
  const Run run = Trained(optimizer);
  CHECK(run.step() == 5);
  const OnnxResumeWeight& weight = run.weights()[0];
  CHECK((weight.value.name == std::string("w") && weight.layout == std::string("io") && weight.value.shape[1] == 3));
  CHECK((weight.slot_count == 2 && weight.slots[1].name == std::string("v") && weight.slots[1].dtype.bits == 32));

  const Optimizer listed = Ok(run.Optimizers()).at(0);
  CHECK(Ok(listed.transforms.at(0).Get<double>("limit")) == 3);
  CHECK(Ok(listed.groups.at(0).rule.Get<std::string>("epsilon_at")) == "corrected");
  CHECK(!listed.groups[0].rule.Get<bool>("beta2").ok());
  CHECK((listed.groups.at(1).name == "optimizer/group_1" && listed.groups[1].weights == std::vector<std::string>{"b"}));
  CHECK(Ok(Trained(listed).Diff(run)) == "[]");
  CHECK(Ok(Trained(listed, 6).Diff(run)).find("\"step\"") != std::string::npos);

  CHECK(std::abs(Ok(run.LearningRate()) - 0.05) < 1e-7);
  CHECK(std::abs(Ok(run.LearningRate("optimizer", 5))) < 1e-7);
  CHECK(std::abs(Ok(run.Value("beta1")) - 0.45) < 1e-7);
  CHECK((Ok(run.Value("weight_decay")) == 0.2 && Ok(run.Value("weight_decay", "optimizer/group_1")) == 0));
  RequireRefusal(run.Value("beta1", "optimizer/group_1").status(), ONNX_RESUME_INVALID, "'beta1'");
  RequireRefusal(run.LearningRate("third").status(), ONNX_RESUME_INVALID, "no group 'third'");
}

TEST_CASE("a view is no copy, and outlasts its run") {
  std::optional run = Ok(Run::FromBytes(Ok(Trained(OneGroup(Adam())).ToBytes())));
  const Tensor view = Ok(run->View("w/m"));
  CHECK(Ok(view.Span<const float>()).data() == Ok(Ok(run->View("w/m")).Matrix<const float>()).data());
  Eigen::Matrix<double, 5, 5> larger = Eigen::Matrix<double, 5, 5>::Zero();
  RequireOk(run->Read("w/m", larger.block<3, 3>(1, 2)));
  run.reset();
  CHECK(larger.block<3, 3>(1, 2) == Ok(view.Matrix<const float>()).cast<double>());
  CHECK(larger.row(0).isZero(0));
  RequireRefusal(view.Span<float>().status(), ONNX_RESUME_INVALID, "read-only");
  RequireRefusal(view.Span<const double>().status(), ONNX_RESUME_INVALID, "another type");
}

TEST_CASE("the list follows a matrix whose memory has moved") {
  Dense dense;
  const Host host = dense.List(OneGroup({"sgd"}), {});
  dense.w = Noise(3, 3, 7);
  const Run run = Ok(host.Snapshot());
  dense.w.setZero();
  CHECK(ValueIn(run, "w") == Noise(3, 3, 7));
}

TEST_CASE("a graph from memory reads the host's weights in their own layout") {
  const std::string layout = GENERATE("io", "oi");
  Dense dense;
  const Run run = Ok(dense.List(OneGroup({"sgd"}), {}, layout).GraphBytes(OutputsFirstModel(), "mse").Snapshot());
  const OnnxResumeDescription& description = run.description();
  CHECK((description.inputs[0].shape[0] == -1 && description.targets[0].name == std::string("y")));

  const Eigen::MatrixXf x = Noise(4, 3, 5), y = Noise(4, 3, 6), w = layout == "io" ? dense.w : dense.w.transpose();
  const Eigen::MatrixXf expected = x.lazyProduct(w).rowwise() + dense.b.transpose();
  CHECK(Ok(Ok(run.Predict({{"x", x}})).at("output").Matrix<const float>()).isApprox(expected));
  CHECK(std::abs(Ok(Ok(Trainer::Create(run)).Step({{"x", x}, {"y", y}})) - (expected - y).squaredNorm() / 12) < 1e-5);
  // One thread, since ThreadSanitizer cannot see how ONNX Runtime's pool synchronizes.
  const double in_parts =
      Ok(Ok(Trainer::Create(run, 1)).StepInParts({{{"x", x}, {"y", y}}, {{"x", x}, {"y", expected}}}));
  CHECK(std::abs(in_parts - (expected - y).squaredNorm() / 24) < 1e-5);
  RequireRefusal(run.Predict({}).status(), ONNX_RESUME_INVALID, "inputs");
}

TEST_CASE("a run is lowered to memory and to files") {
  const Run run = Ok(Dense().List(OneGroup(Adam()), {}).GraphBytes(OutputsFirstModel(), "mse").Snapshot());
  const Answer lowered = Ok(run.Lower());
  onnx::ModelProto step;
  REQUIRE(step.ParseFromString(lowered.text));
  CHECK(static_cast<size_t>(step.graph().input_size()) == 2 + lowered.tensors.size());
  CHECK(Ok(lowered.tensors.at("w").Matrix<const float>()) == Dense().w);

  const std::filesystem::path folder = std::filesystem::temp_directory_path() / std::to_string(std::random_device()());
  std::filesystem::create_directory(folder);
  RequireOk(run.SaveLowered(folder / "step.onnx"));
  CHECK(std::filesystem::exists(folder / "step.state.safetensors"));
  RequireOk(run.Save(folder / "run.onnx"));
  RequireRefusal(run.SaveLowered(folder / "run.onnx"), ONNX_RESUME_INVALID, "would replace a run");
  CHECK(Ok(Run::Load(folder / "run.onnx")).weights().size() == 2);
  std::filesystem::remove_all(folder);
}

TEST_CASE("a config is converted") {
  const std::string adam = R"({"class_name": "Adam", "config": {"learning_rate": 0.5}})";
  RequireRefusal(Convert(adam, "torch").status(), ONNX_RESUME_UNSUPPORTED, "epsilon");
  const std::string answer = Ok(Convert(adam, "torch", /*approximate=*/true));
  CHECK_THAT(answer, Catch::Matchers::ContainsSubstring("\"lr\":0.5") &&
                         Catch::Matchers::ContainsSubstring("\"differences\":[\"epsilon"));
  RequireRefusal(Convert(adam, "pytorch").status(), ONNX_RESUME_INVALID, "pytorch");
}

Result<Run> FromText(const char* optimizer) {
  Dense dense;
  const Tensor w(dense.w);
  const DLTensor lent = w.dlpack();
  const char* name = "w";
  const auto builder = Ok(detail::Own(onnx_resume_builder_free, onnx_resume_builder_create));
  RequireOk(Status::Of(onnx_resume_builder_add_parameter(builder.get(), name, &lent)));
  if (Status status = Status::Of(onnx_resume_builder_add_group(builder.get(), optimizer, &name, 1)); !status)
    return status;
  return Ok(Run::From(onnx_resume_builder_finish, builder.get())).Updated({});
}

TEST_CASE("a group's text may have the names of our settings") {
  const auto [text, setting, value] = GENERATE(table<const char*, std::string, double>({
      {"adam:lr=0.1,beta1=0.8,beta2=0.9,epsilon=1e-5,epsilon_at=raw", "beta1", 0.8},
      {"adamw:lr=0.1,beta2=0.95,weight_decay=0.3", "weight_decay", 0.3},
      {"adamw:lr=0.1,betas=(0.5,0.6),epsilon=1e-5", "epsilon", 1e-5},
      {"momentum:lr=0.1,momentum=0.7,rate_in_buffer=True", "momentum", 0.7},
      {"rmsprop:lr=0.1,rho=0.6", "rho", 0.6},
      {"lion:lr=0.1,beta1=0.5,beta2=0.6", "beta2", 0.6},
      {"lion:learning_rate=0.1,beta_1=0.5", "beta1", 0.5},
  }));
  const Run run = Ok(FromText(text));
  CHECK((Ok(run.Value(setting)) == value && Ok(run.LearningRate()) == 0.1));
  RequireRefusal(FromText("adam:beta1=0.8,betas=(0.5,0.6)").status(), ONNX_RESUME_INVALID, "set the same");
  RequireRefusal(FromText("momentum:lr=0.1,momentun=0.7").status(), ONNX_RESUME_INVALID, "no setting 'momentun'");
}

TEST_CASE("a mistake in the list is named") {
  Optimizer twice = OneGroup({"sgd"});
  twice.groups.push_back(twice.groups[0]);
  Optimizer stopped_clock = OneGroup({"sgd"});
  stopped_clock.groups[0].clock.period = 0;
  const auto [optimizer, cause] = GENERATE_COPY(table<Optimizer, std::string>({
      {OneGroup({"adamw"}), "the rule 'adamw' is not one of"},
      {OneGroup({"adam", {{"beta1", 0.9}}}), "'beta2' of adam is missing"},
      {OneGroup({"momentum", {{"momentum", "high"}}}), "its type is number"},
      {OneGroup({"momentum", {{"momentum", NAN}}}), "is no number"},
      {OneGroup({"momentum", {{"momentum", Any()}}}), "has no value"},
      {OneGroup({"sgd", {{"momentum", 0.9}}}), "sgd has no setting 'momentum'"},
      {OneGroup({"sgd"}, {-1}), "0 or more"},
      {OneGroup({"sgd"}, {INFINITY}), "finite"},
      {OneGroup({"sgd"}, {0.1, {{"clip_norm", {{"limit", 1}}}}}), "the schedule 'clip_norm'"},
      {OneGroup({"sgd"}, {0.1, {{"cosine", {{"steps", 0}}}}}), "the learning rate"},
      {OneGroup({"sgd"}, {0.1, {{"stairs", {{"boundaries", std::vector{1.0, 2.0}}, {"values", std::vector{1.0}}}}}}),
       "values"},
      {OneGroup({"sgd"}, {0.1}, {"", {0.1}}), "the kind of weight decay"},
      {OneGroup({"sgd"}, {0.1}, {}, {{"accumulate", {{"batches", 1.5}}}}), "no whole number"},
      {OneGroup({"sgd"}, {0.1}, {}, {{"clip_norm", {{"limit", 0}}}}), "above 0"},
      {twice, "in two groups"},
      {stopped_clock, "period"},
      {Optimizer{{{{"kernel"}, {"sgd"}, {0.1}}}}, "no parameter 'kernel'"},
      {Optimizer{}, "no group"},
  }));
  RequireRefusal(Dense().List(optimizer, {}).Snapshot().status(), ONNX_RESUME_INVALID, cause);
}

TEST_CASE("a mistake in the tensors is named") {
  RequireRefusal(Dense().List(OneGroup(Adam()), {"m"}).Snapshot().status(), ONNX_RESUME_INVALID, "no slot 'v'");
  RequireRefusal(Dense().List(OneGroup(Adam()), {"exp_avg"}).Snapshot().status(), ONNX_RESUME_INVALID, "It has m, v");
  RequireRefusal(Dense().List(OneGroup(Adam()), {}, "hwio").Snapshot().status(), ONNX_RESUME_INVALID,
                 "the layout 'hwio'");
  RequireRefusal(Dense().List(OneGroup(Adam()), {}).GraphBytes("text", "mse").Snapshot().status(), ONNX_RESUME_CORRUPT,
                 "ONNX");
}

TEST_CASE("NULL is refused, and leaves the outputs alone") {
  const Run run = Trained(OneGroup({"sgd"}));
  const auto held = Ok(detail::Own(onnx_resume_builder_free, onnx_resume_builder_create));
  OnnxResumeBuilder* builder = held.get();
  OnnxResumeRun* made = nullptr;
  OnnxResumeAnswer* answer = nullptr;
  const OnnxResumeDescription* description = nullptr;
  const OnnxResumeGroup no_rule = {};
  const OnnxResumeOptimizer no_groups = {.group_count = 1}, with_no_rule = {.groups = &no_rule, .group_count = 1};
  const OnnxResumeSpec no_settings = {"adam", nullptr, 1};
  const OnnxResumeRule no_function = {};
  int64_t step = -1;
  double value = -1;
  for (int position = 0;
       const OnnxResumeStatus status : {onnx_resume_builder_add_optimizer(builder, nullptr),
                                        onnx_resume_builder_add_optimizer(builder, &no_groups),
                                        onnx_resume_builder_add_optimizer(builder, &with_no_rule),
                                        onnx_resume_builder_set_layout(builder, nullptr, "io"),
                                        onnx_resume_builder_set_constraint(builder, "w", nullptr),
                                        onnx_resume_builder_add_state(builder, nullptr, "a", nullptr),
                                        onnx_resume_builder_set_loss_scale(builder, nullptr),
                                        onnx_resume_builder_set_graph_bytes(builder, nullptr, 1, "mse"),
                                        onnx_resume_builder_map(nullptr, "a", "b"),
                                        onnx_resume_builder_restore(nullptr, run.get(), &step),
                                        onnx_resume_builder_restore(builder, nullptr, &step),
                                        onnx_resume_builder_restore(builder, run.get(), nullptr),
                                        onnx_resume_builder_prove(builder, nullptr, nullptr),
                                        onnx_resume_run_adapt(run.get(), &no_settings, 1, &made),
                                        onnx_resume_run_adapt(nullptr, nullptr, 0, &made),
                                        onnx_resume_run_describe(nullptr, &description),
                                        onnx_resume_run_describe(run.get(), nullptr),
                                        onnx_resume_run_value(run.get(), nullptr, nullptr, 0, &value),
                                        onnx_resume_run_value(run.get(), nullptr, "learning_rate", -1, &value),
                                        onnx_resume_run_view(run.get(), nullptr, &answer),
                                        onnx_resume_run_lower(nullptr, 0, &answer),
                                        onnx_resume_run_save_lowered(run.get(), nullptr, 0, 0),
                                        onnx_resume_run_predict(nullptr, nullptr, 1, &answer),
                                        onnx_resume_run_predict(run.get(), nullptr, 1, &answer),
                                        onnx_resume_run_diff(run.get(), nullptr, 0, &answer),
                                        onnx_resume_convert(nullptr, "torch", 0, &answer),
                                        onnx_resume_define_rule(nullptr),
                                        onnx_resume_define_rule(&no_function)}) {
    CAPTURE(position++);
    CHECK(status == ONNX_RESUME_INVALID);
  }
  CHECK((!made && !answer && !description && step == -1 && value == -1));
}

}  // namespace
}  // namespace onnx_resume::testing
