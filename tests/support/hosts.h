// A small runtime for the tests of the C and C++ interface.
#pragma once

#include <onnx/defs/parser.h>

#include <Eigen/Core>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <onnx_resume.hpp>
#include <random>

namespace onnx_resume::testing {

inline void RequireOk(const Status& status) {
  INFO(status.message());
  REQUIRE(status.ok());
}

template <typename T>
T Ok(Result<T> result) {
  RequireOk(result.status());
  return *std::move(result);
}

inline void RequireRefusal(const Status& status, OnnxResumeStatus code, const std::string& cause) {
  CHECK_THAT(status.message(), Catch::Matchers::ContainsSubstring(cause));
  CHECK(status.code() == code);
}

inline Eigen::MatrixXf Noise(Eigen::Index rows, Eigen::Index columns, int64_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  return Eigen::MatrixXf::NullaryExpr(rows, columns, [&] { return normal(random); });
}

inline std::string ModelBytes(const std::string& graph) {
  onnx::ModelProto model;
  const auto status = onnx::OnnxParser::Parse(model, ("<ir_version: 8, opset_import: [\"\": 17]>" + graph).c_str());
  INFO(status.ErrorMessage());
  REQUIRE(status.IsOK());
  return model.SerializeAsString();
}

inline const Spec& Adam() {
  static const Spec adam{"adam", {{"beta1", 0.9}, {"beta2", 0.99}, {"epsilon", 1e-3}}};
  return adam;
}

// A square matrix, so that a wrong layout would fit, and a bias.
struct Dense {
  Eigen::MatrixXf w = Noise(3, 3, 1);
  Eigen::VectorXf b = Noise(3, 1, 2);
  std::map<std::string, Eigen::MatrixXf> w_slots = {};
  std::map<std::string, Eigen::VectorXf> b_slots = {};
  int64_t step = 0;

  Host List(const Optimizer& optimizer, const std::vector<std::string>& slots, const std::string& layout = "io") {
    Host host(step);
    host.Weight("w", w, layout);
    for (const std::string& slot : slots)
      host.Slot(slot, w_slots.try_emplace(slot, Eigen::MatrixXf::Zero(3, 3)).first->second);
    host.Weight("b", b);
    for (const std::string& slot : slots)
      host.Slot(slot, b_slots.try_emplace(slot, Eigen::VectorXf::Zero(3)).first->second);
    return host.Optimizer(optimizer);
  }
};

inline Optimizer OneGroup(Spec rule, Scheduled rate = {0.1}, WeightDecay decay = {},
                          std::vector<Spec> transforms = {}) {
  return {{{{"w", "b"}, std::move(rule), std::move(rate), std::move(decay)}}, std::move(transforms)};
}

// The gradients depend only on the step.
inline Run Stepped(const Run& run, int steps) {
  Trainer trainer = Ok(Trainer::Create(run, 1));
  for (int64_t step = run.step(); step < run.step() + steps; ++step) {
    const Eigen::MatrixXf w = Noise(3, 3, 100 + step);
    const Eigen::VectorXf b = Noise(3, 1, 200 + step);
    Ok(trainer.Step({{"gradient/w", w}, {"gradient/b", b}}));
  }
  return Ok(trainer.Snapshot());
}

inline Run Trained(const Optimizer& optimizer, int steps = 5) {
  return Stepped(Ok(Dense().List(optimizer, {}).Snapshot()), steps);
}

inline Eigen::MatrixXf ValueIn(const Run& run, const std::string& name) {
  return Ok(Ok(run.View(name)).Matrix<const float>());
}

inline bool GoOnAlike(const Run& a, const Run& b) {
  const std::array later = {Stepped(a, 6), Stepped(b, 6)};
  return ValueIn(later[0], "w").isApprox(ValueIn(later[1], "w"), 1e-5) &&
         ValueIn(later[0], "b").isApprox(ValueIn(later[1], "b"), 1e-5);
}

}  // namespace onnx_resume::testing
