#include "plugin/trainer/first_batch.h"

#include <algorithm>
#include <cmath>

namespace onnx_resume {

void FirstBatch::Observe(std::span<const Tensor> batch, double loss) {
  constexpr size_t kEarlySteps = 32;
  last_loss_was_far_off_ = !early_sizes_.empty() && IsFarOff(loss);
  if (!std::isfinite(loss) || last_loss_was_far_off_ || early_sizes_.size() == kEarlySteps) return;
  if (early_sizes_.empty()) {
    for (const Tensor& array : batch) batch_.push_back(array.Owned());
    loss_ = loss;
  }
  early_sizes_.insert(std::ranges::lower_bound(early_sizes_, std::abs(loss)), std::abs(loss));
}

bool FirstBatch::IsFarOff(double loss) const {
  constexpr double kFactor = 1000;
  // The first loss may be small by chance, and the later ones may be on their way up.
  const double usual = std::max({1.0, std::abs(loss_), early_sizes_[early_sizes_.size() / 4]});
  return !std::isfinite(loss) || loss > kFactor * usual;
}

std::optional<std::string> FirstBatch::Divergence(double loss) const {
  if (!IsFarOff(loss)) return std::nullopt;
  return absl::StrCat("the run has diverged: its loss on the first batch has gone from ", loss_, " to ", loss, ".");
}

}  // namespace onnx_resume
