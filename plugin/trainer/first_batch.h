#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/tensor.h"

namespace onnx_resume {

// A loss that is far off may come from a bad batch, or from weights that have blown up. A trainer's first batch tells
// which, since its loss was an ordinary one.
class FirstBatch {
 public:
  void Observe(std::span<const Tensor> batch, double loss);

  // Empty until a batch has had a finite loss.
  const std::vector<Tensor>& batch() const { return batch_; }
  bool last_loss_was_far_off() const { return last_loss_was_far_off_; }
  // A sentence, if this loss on the first batch is far off.
  std::optional<std::string> Divergence(double loss) const;

 private:
  bool IsFarOff(double loss) const;

  std::vector<Tensor> batch_;
  double loss_ = 0;
  std::vector<double> early_sizes_;  // Of the first losses, in ascending order.
  bool last_loss_was_far_off_ = false;
};

}  // namespace onnx_resume
