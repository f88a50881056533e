// The proof that a host's update is the one that it describes, and rules with state of any kind.
#include <catch2/generators/catch_generators.hpp>

#include "support/hosts.h"

namespace onnx_resume::testing {
namespace {

MatrixMap<float> In(const Tensors& tensors, const std::string& name) { return *tensors.at(name).Matrix<float>(); }

// AdamW after clipping, with a rate that drops after step 5000; unless it has the fault.
void AdamWith(const std::string& fault, int64_t step, const Tensors& tensors) {
  const double norm = std::hypot(In(tensors, "gradient/w").norm(), In(tensors, "gradient/b").norm());
  const double rate = step > (fault == "a late drop" ? 5001 : 5000) && fault != "no drop" ? 0.01 : 0.1;
  const auto time = static_cast<double>(fault == "a count from 2" ? step + 2 : step + 1);
  for (const std::string name : {"w", "b"}) {
    auto w = In(tensors, name), m = In(tensors, name + "/m"), v = In(tensors, name + "/v");
    Eigen::MatrixXf g = In(tensors, "gradient/" + name);
    if (fault != "no clipping") g *= std::min(1.0, 2 / (fault == "clipping each" ? g.norm() : norm));
    const double share = fault == "a sum for m" ? 1 : 0.1;
    m = 0.9 * m + share * g;
    v = 0.99 * v + 0.01 * g.cwiseAbs2();
    const double correction = 1 - std::pow(0.99, time);
    const Eigen::MatrixXf root =
        (v / correction).array().sqrt() + (fault == "a raw epsilon" ? 1e-3 / std::sqrt(correction) : 1e-3);
    if (fault != "no decay on b" || name == "w") w *= 1 - rate * 0.01;
    w -= rate * (0.1 / share) / (1 - std::pow(0.9, time)) * m.cwiseQuotient(root);
    if (fault == "NaN") w(0, 0) = NAN;
  }
}

TEST_CASE("the proof finds each slip in a host's update") {
  const Scheduled rate{0.1, {{"stairs", {{"boundaries", std::vector{5000.0}}, {"values", std::vector{0.1}}}}}};
  const Optimizer optimizer = OneGroup(Adam(), rate, {"rate_scaled", {0.01}}, {{"clip_global_norm", {{"limit", 2}}}});
  const std::string fault = GENERATE("", "no drop", "a late drop", "a count from 2", "no clipping", "clipping each",
                                     "a sum for m", "a raw epsilon", "no decay on b", "NaN");
  const int steps = GENERATE(0, 5);
  CAPTURE(fault, steps);
  Dense dense;
  Host host = dense.List(optimizer, {"m", "v"});
  RequireOk(host.Restore(Trained(optimizer, steps)));
  const Dense before = dense;
  const Status status = host.ProveWith(std::bind_front(AdamWith, fault)).Snapshot().status();
  if (fault.empty()) RequireOk(status);
  if (!fault.empty())
    RequireRefusal(status, ONNX_RESUME_UNSUPPORTED, fault.ends_with("drop") ? "at step 5001" : "differs by");
  CHECK((dense.w == before.w && dense.w_slots == before.w_slots));
}

// A factored rule with a slot of integers, whose step is divided by an average of the global norm.
const Rule& Factored() {
  static const Rule rule{.name = "factored",
                         .update = R"(<domain: "test", opset_import: ["": 18]>
        Update(weight, gradient, learning_rate, rows, last_sign, next_norm, decay) => (next_weight, next_rows, sign) {
          one = Constant<value_ints = [1]>()
          squares = Mul(gradient, gradient)
          means = ReduceMean<keepdims = 0>(squares, one)
          kept = Mul(decay, rows)
          next_rows = Add(kept, means)
          column = Unsqueeze(next_rows, one)
          root = Sqrt(column)
          scale = Mul(root, next_norm)
          before = Cast<to = 1>(last_sign)
          pushed = Add(gradient, before)
          direction = Div(pushed, scale)
          change = Mul(learning_rate, direction)
          next_weight = Sub(weight, change)
          signs = Sign(gradient)
          sign = Cast<to = 3>(signs)
        })",
                         .slots = {"rows: float32[w0] = 1", "last_sign: int8"},
                         .state = {"norm = 1", "seen: int64[2]"},
                         .measure = R"(<domain: "test", opset_import: ["": 17]>
        Measure(gradient) => (squares) { squares = ReduceSumSquare<keepdims = 0>(gradient) })",
                         .advance = R"(<domain: "test", opset_import: ["": 17]>
        Advance(norm, seen, squares, decay) => (next_norm, next_seen) {
          kept = Mul(decay, norm)
          root = Sqrt(squares)
          next_norm = Add(kept, root)
          more = Constant<value_ints = [1, 4000000000]>()
          next_seen = Add(seen, more)
        })"};
  return rule;
}

// The same by hand, after accumulating two batches and under a warm-up that moves with each update.
void FactoredByHand(int64_t step, const Tensors& tensors) {
  double squares = 0;
  for (const std::string name : {"p", "q"}) {
    auto sum = In(tensors, name + "/gradient_sum");
    sum += In(tensors, "gradient/" + name);
    squares += (sum / 2).squaredNorm();
  }
  if (step % 2 == 0) return;
  float& norm = In(tensors, "optimizer/state/norm")(0, 0);
  norm = static_cast<float>(0.5 * norm + std::sqrt(squares));
  const std::span seen = *tensors.at("optimizer/state/seen").Span<int64_t>();
  seen[0] += 1;
  seen[1] += 4000000000;
  const int64_t updates = step / 2;
  const double rate = 0.1 * std::min(1.0, 0.5 + static_cast<double>(updates) / 8);
  for (const std::string name : {"p", "q"}) {
    auto w = In(tensors, name), rows = In(tensors, name + "/rows"), sum = In(tensors, name + "/gradient_sum");
    auto sign = *tensors.at(name + "/last_sign").Matrix<int8_t>();
    const Eigen::MatrixXf g = sum / 2;
    rows = 0.5 * rows + g.cwiseAbs2().rowwise().mean();
    w -= rate / norm * ((g + sign.cast<float>()).array().colwise() / rows.col(0).array().sqrt()).matrix();
    sign = g.cwiseSign().cast<int8_t>();
    sum.setZero();
  }
}

struct FactoredRuntime {
  struct Weight {
    Eigen::MatrixXf value;
    Eigen::VectorXf rows = Eigen::VectorXf::Ones(value.rows());
    Eigen::Matrix<int8_t, Eigen::Dynamic, Eigen::Dynamic> sign = 0 * value.cast<int8_t>();
    Eigen::MatrixXf sum = 0 * value;
  };
  std::map<std::string, Weight> weights = {{"p", {Noise(9, 6, 1)}}, {"q", {Noise(2, 7, 2)}}};
  float norm = 1;
  std::array<int64_t, 2> seen = {};
  int64_t step = 0;

  Host List() {
    Host host(step);
    Optimizer optimizer{{}, {{"accumulate", {{"batches", 2}}}}};
    for (auto& [name, own] : weights) {
      host.Weight(name, own.value).Slot("rows", own.rows).Slot("last_sign", own.sign).Slot("gradient_sum", own.sum);
      optimizer.groups.push_back({.weights = {name},
                                  .rule = {"factored", {{"decay", 0.5}}},
                                  .learning_rate = {0.1, {{"ramp", {{"steps", 4}, {"from", 0.5}, {"to", 1}}}}},
                                  .clock = {.period = 2}});
    }
    return host.Optimizer(optimizer).State("norm", norm).State("seen", seen).ProveWith(FactoredByHand);
  }

  // On the trainer, or else by hand.
  void Step(Trainer* trainer = nullptr) {
    std::map<std::string, Eigen::MatrixXf> gradients;
    Tensors tensors;
    for (const auto& [name, own] : weights)
      tensors.emplace("gradient/" + name, gradients[name] = Noise(own.value.rows(), own.value.cols(), step));
    if (trainer) Ok(trainer->Step(tensors));
    tensors.insert({{"optimizer/state/norm", norm}, {"optimizer/state/seen", seen}});
    for (auto& [name, own] : weights) {
      tensors.insert({{name, own.value},
                      {name + "/rows", own.rows},
                      {name + "/last_sign", own.sign},
                      {name + "/gradient_sum", own.sum}});
    }
    if (!trainer) FactoredByHand(step, tensors);
    ++step;
  }
};

TEST_CASE("a registered rule has slots of any shape and type, and state of the whole optimizer") {
  RequireOk(Register(Factored()));
  FactoredRuntime whole, relayed;
  while (whole.step < 12) whole.Step();
  while (relayed.step < 3) relayed.Step();
  const Run run = Ok(Run::FromBytes(Ok(Ok(relayed.List().Snapshot()).ToBytes())));
  Trainer trainer = Ok(Trainer::Create(run, 1));
  while (relayed.step < 9) relayed.Step(&trainer);
  CHECK(relayed.seen[0] == 1);
  RequireOk(relayed.List().Restore(Ok(trainer.Snapshot())));
  while (relayed.step < 12) relayed.Step();
  CHECK(relayed.seen == std::array<int64_t, 2>{6, 24000000000});
  for (const auto& [name, own] : whole.weights) {
    CHECK(own.value.isApprox(relayed.weights[name].value, 1e-6));
    CHECK(own.sign == relayed.weights[name].sign);
  }

  relayed.weights["p"].rows.resize(6);
  RequireRefusal(relayed.List().Snapshot().status(), ONNX_RESUME_INVALID, "no slot 'rows' of the shape [9]");
}

TEST_CASE("a mistake in a rule is named") {
  const auto changed = [](auto change) {
    Rule rule = Factored();
    rule.name = "mistaken";
    change(rule);
    return Register(rule);
  };
  RequireRefusal(changed([](Rule& rule) { rule.slots[0] = "rows: float[w0]"; }), ONNX_RESUME_INVALID,
                 "declares no tensor");
  RequireRefusal(changed([](Rule& rule) { rule.slots[0] = "rows: float32[x]"; }), ONNX_RESUME_INVALID,
                 "declares no tensor");
  RequireRefusal(changed([](Rule& rule) { rule.state[0] = "rows"; }), ONNX_RESUME_INVALID, "two tensors with the name");
  RequireRefusal(changed([](Rule& rule) { rule.advance.clear(); }), ONNX_RESUME_INVALID, "needs both");
}

}  // namespace
}  // namespace onnx_resume::testing
