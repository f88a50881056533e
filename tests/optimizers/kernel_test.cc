#include "optimizers/schedules.h"
#include "tests/support/kernel_run.h"
#include "tests/support/tensors.h"

namespace onnx_resume::testing {
namespace {

Tensor Floats(const std::vector<double>& values) {
  return Tensor::FromDoubles(DType::kFloat32, {std::ssize(values)}, values);
}

TEST_CASE("Adam's first step moves each weight by the rate, against its gradient") {
  KernelRun kernel(
      FreshRun({Floats({1, 2})}, {"", {"adam", {{"beta1", 0.9}, {"beta2", 0.999}, {"epsilon", 0.0}}}, {0.25}}), 1);
  kernel.Set("gradient/w0", Floats({3, -0.01}));
  kernel.Step();
  CHECK(Gap(kernel.Get("w0"), Floats({0.75, 2.25})) < 1e-6);
  CHECK(Gap(kernel.Get("w0/m"), Floats({0.3, -0.001})) < 1e-6);
  CHECK(kernel.Get("optimizer/count").Item() == 1);
}

TEST_CASE("A global norm spans all the weights") {
  KernelRun kernel(
      FreshRun({Floats({0}), Floats({0, 0})}, {"", {"sgd"}, {1}}, {{"clip_global_norm", {{"limit", 1.0}}}}), 1);
  kernel.Set("gradient/w0", Floats({3}));
  kernel.Set("gradient/w1", Floats({0, 4}));
  kernel.Step();
  CHECK(Gap(kernel.Get("w0"), Floats({-0.6})) < 1e-6);
  CHECK(Gap(kernel.Get("w1"), Floats({0, -0.8})) < 1e-6);
}

TEST_CASE("Every assignment sees the inputs as they were") {
  Program program;
  const Value a = program.Input(DType::kFloat32, {2});
  const Value b = program.Input(DType::kFloat32, {2});
  const Value c = program.Input(DType::kFloat32, {2});
  std::array<float, 6> memory = {1, 2, 10, 20, 0, 0};
  Kernel(program, {{a, b + 1}, {b, a}, {c, a * b + Sum(a)}}, 1)
      .Run(std::array<void*, 3>{memory.data(), &memory[2], &memory[4]});
  CHECK(memory == std::array<float, 6>{11, 21, 1, 2, 13, 43});
}

TEST_CASE("The number of threads does not change a bit") {
  std::mt19937 random(1);
  const Run run =
      FreshRun({RandomTensor({700, 301}, random)},
               {"", {"lamb", {{"beta1", 0.9}, {"beta2", 0.99}, {"epsilon", 0.0}, {"trust_ratio", true}}}, {0.1}});
  KernelRun one(run, 1);
  KernelRun several(run, 3);
  one.Step();
  several.Step();
  CHECK(one.Get("w0").Checksum() == several.Get("w0").Checksum());
  CHECK(Gap(one.Get("w0"), run.parameters[0].value) > 0.01);
}

TEST_CASE("Every operation agrees with its scalar form, at any length") {
  std::mt19937 random(1);
  for (const int64_t count : {2, 31, 32, 64, 129, 1000}) {
    for (int op = 0; op <= static_cast<int>(Op::kIdentity); ++op) {
      std::vector<double> numbers = RandomTensor({count}, random).ToDoubles();
      numbers[1] = NAN;
      const Buffer a(Floats(numbers)), b(RandomTensor({count}, random, 0.5, 2)), first(b.tensor()), second(b.tensor());
      Program program;
      std::array<Value, 4> in;
      for (Value& value : in) value = program.Input(DType::kFloat32, {count});
      const auto apply = [&](Value x, Value y) {
        return program.Apply(static_cast<Op>(op), std::array{x, y, in[1]}, {.dtype = DType::kFloat32});
      };
      // Each time the other operand is the latest result.
      Kernel(program, {{in[2], apply(in[0] * 2, in[1])}, {in[3], apply(in[0], in[1] * 2)}}, 1)
          .Run(std::array{a.data(), b.data(), first.data(), second.data()});
      for (int64_t i = 0; i < count; ++i) {
        const double y = b.tensor().Rows(i, i + 1).Item();
        for (const auto& [result, expected] :
             {std::pair{&first, EvaluateScalar(static_cast<Op>(op), DType::kFloat32, 2 * numbers[i], y, y)},
              {&second, EvaluateScalar(static_cast<Op>(op), DType::kFloat32, numbers[i], 2 * y, y)}}) {
          const double actual = result->tensor().Rows(i, i + 1).Item();
          INFO(NameOf(static_cast<Op>(op)) << " at " << i << " of " << count);
          REQUIRE(
              (std::isnan(expected) ? std::isnan(actual) : std::abs(actual - expected) <= 1e-6 * std::abs(expected)));
        }
      }
    }
  }
}

TEST_CASE("Schedules compose in order") {
  const Scheduled rate{8,
                       {{"piecewise", {{"boundaries", std::vector{2.0}}, {"values", std::vector{4.0}}}},
                        {"inverse_time", {{"steps", 1.0}, {"factor", 1.0}}}}};
  CHECK(ValueAt(rate, 1) == 4);
  CHECK(ValueAt(rate, 3) == 1);
}

TEST_CASE("A tensor with strides reads in row-major order, and must fit its bytes") {
  const Bytes bytes = Floats({1, 2, 3, 4, 5, 6}).Contiguous();
  CHECK(Tensor::View(DType::kFloat32, {2, 3}, bytes, {1, 2}).ToDoubles() == std::vector<double>{1, 3, 5, 2, 4, 6});
  CHECK_THROWS_AS(Tensor::View(DType::kFloat32, {2, 3}, bytes, {2, 2}), Refusal);
  CHECK_THROWS_AS(Tensor::View(DType::kFloat32, {7}, bytes), Refusal);
  CHECK_THROWS_AS(Tensor::View(DType::kFloat32, {int64_t{1} << 62, 4}, Bytes()), Refusal);
}

}  // namespace
}  // namespace onnx_resume::testing
