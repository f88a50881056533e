#include "plugin/trainer/batch_order.h"

#include <absl/strings/str_cat.h>

#include <numeric>
#include <random>

namespace onnx_resume {

BatchOrder::BatchOrder(const Settings& settings, int64_t step, const Json& saved)
    : settings_(settings), step_(step), rows_(settings.rows) {
  if (const Json& batch = Member(saved, "batch"); batch.is_number_integer()) {
    batch_ = batch;
    if (batch_ < 0 || batch_ >= batches_per_epoch() || Position() != saved) batch_ = 0;
  }
  Arrange();
}

// Not std::shuffle, whose result differs between standard libraries.
void BatchOrder::Arrange() {
  std::iota(rows_.begin(), rows_.end(), 0);
  if (!settings_.shuffle) return;
  const int64_t first_step = step_ - batch_;
  std::seed_seq seeds = {settings_.seed, settings_.seed >> 32, first_step, first_step >> 32};
  std::mt19937_64 random(seeds);
  for (size_t i = rows_.size(); i > 1; --i) std::swap(rows_[i - 1], rows_[random() % i]);
}

std::span<const int64_t> BatchOrder::Rows() const {
  const int64_t first = batch_ * settings_.batch_size;
  return std::span(rows_).subspan(first, std::min(settings_.batch_size, settings_.rows - first));
}

void BatchOrder::Advance() {
  ++step_;
  batch_ = (batch_ + 1) % batches_per_epoch();
  if (batch_ == 0) Arrange();
}

Json BatchOrder::Position() const {
  return {{"data", absl::StrCat(absl::Hex(settings_.data_checksum, absl::kZeroPad16))},
          {"batch_size", settings_.batch_size},
          {"shuffle", settings_.shuffle},
          {"seed", settings_.seed},
          {"step", step_},
          {"batch", batch_}};
}

}  // namespace onnx_resume
