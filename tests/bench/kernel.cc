// Prints the median milliseconds of one update of 25 million parameters. compare.py sets that beside PyTorch's.
#include <algorithm>
#include <chrono>
#include <iostream>

#include "tests/support/kernel_run.h"

namespace onnx_resume {
namespace {

double Milliseconds(const Group& group, int threads) {
  testing::KernelRun kernel(
      testing::FreshRun(std::vector(25, Tensor::Filled(DType::kFloat32, {1000, 1000}, 0.5)), group), threads);
  std::vector<double> times;
  for (int i = 0; i < 31; ++i) {
    const auto start = std::chrono::steady_clock::now();
    kernel.Step();
    times.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace
}  // namespace onnx_resume

int main() {
  using onnx_resume::Milliseconds;
  constexpr int kThreads = 2;
  std::cout << Milliseconds({"",
                             {"adam", {{"beta1", 0.9}, {"beta2", 0.999}, {"epsilon", 1e-8}}},
                             {1e-3},
                             {{"rate_scaled", {1e-2}}}},
                            kThreads)
            << '\n'
            << Milliseconds({"", {"momentum", {{"momentum", 0.9}}}, {1e-3}}, kThreads) << '\n';
}
