#include "plugin/trainer/device_proof.h"

#include <cmath>

#include "base/bands.h"
#include "base/refusal.h"

namespace onnx_resume {
namespace {

// Of the elements that either side has moved. Some always differ: where a gradient is only rounding, Adam still takes
// a whole step.
double ShareThatDiffers(std::span<const Tensor> before, std::span<const Tensor> expected,
                        std::span<const Tensor> found) {
  double moved = 0;
  double different = 0;
  for (size_t i = 0; i < before.size(); ++i) {
    ForEachBand(std::array{before[i], expected[i], found[i]}, [&](const Band& band) {
      for (size_t k = 0; k < band[0].size(); ++k) {
        const double old = band[0][k];
        if (!std::isfinite(old) || (band[1][k] == old && band[2][k] == old)) continue;
        ++moved;
        different +=
            !(std::abs(band[2][k] - band[1][k]) <= 0.05 * std::abs(band[1][k] - old) + 5e-7 * std::abs(old) + 1e-30);
      }
    });
  }
  return different / std::max(moved, 1.0);
}

}  // namespace

bool ProveDevice(Executor& device, Executor& cpu, std::span<const Tensor> batch) {
  const auto expected = Attempt([&] { return cpu.Compute(batch, {}); });
  if (!expected.ok() || expected->failed_check) return false;
  const auto refuse = [&](const auto&... difference) {
    Refuse(Unsupported(device.placement().provider, " does not compute this step as the CPU does: ", difference...,
                       ". Set its options to compute in float32, or use another provider."));
  };
  const Executor::Reading found = device.Compute(batch, {});
  if (!std::isfinite(expected->loss) && !std::isfinite(found.loss)) return false;
  if (!std::isfinite(expected->loss) ||
      !(std::abs(found.loss - expected->loss) <= 2e-4 * std::abs(expected->loss) + 1e-6))
    refuse("its loss is ", found.loss, ", and not ", expected->loss);
  if (const Executor::Outcome outcome = cpu.Apply(/*follows_skipped=*/false); outcome.spoiled || outcome.skipped_to)
    return false;

  const std::vector<Tensor> before(device.State().begin(), device.State().end());
  device.Apply(/*follows_skipped=*/false);
  const auto share = Catching([&] { return ShareThatDiffers(before, cpu.State(), device.State()); });
  device.Restore(before);
  constexpr double kMostThatMayDiffer = 0.2;
  if (OrRefuse(share) > kMostThatMayDiffer)
    refuse(std::lround(100 * *share), "% of the weights and the optimizer state differ after it");
  return true;
}

}  // namespace onnx_resume
