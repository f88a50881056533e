// bench_kernel AdamW|momentum THREADS prints the median seconds of one update of 25 million parameters.
#include <algorithm>
#include <chrono>
#include <iostream>

#include "tests/support/kernel_run.h"

namespace onnx_resume {
namespace {

double Seconds(std::string_view rule, int threads) {
  const Group adamw{
      "", {"adam", {{"beta1", 0.9}, {"beta2", 0.999}, {"epsilon", 1e-8}}}, {1e-3}, {{"rate_scaled", {1e-2}}}};
  const Group momentum{"", {"momentum", {{"momentum", 0.9}}}, {1e-3}};
  const std::vector weights(25, Tensor::Filled(DType::kFloat32, {1000, 1000}, 0.5));
  testing::KernelRun kernel(testing::FreshRun(weights, rule == "AdamW" ? adamw : momentum), threads);
  std::vector<double> times;
  for (int i = 0; i < 61; ++i) {
    const auto start = std::chrono::steady_clock::now();
    kernel.Step();
    times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace
}  // namespace onnx_resume

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  std::cout << onnx_resume::Seconds(argv[1], std::stoi(argv[2])) << '\n';
}
