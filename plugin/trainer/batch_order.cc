#include "plugin/trainer/batch_order.h"

#include <absl/strings/str_cat.h>

#include <numeric>
#include <random>

namespace onnx_resume {

namespace {

std::string ChecksumText(uint64_t checksum) { return absl::StrCat(absl::Hex(checksum, absl::kZeroPad16)); }

}  // namespace

BatchOrder::BatchOrder(const Settings& settings, int64_t step)
    : settings_(settings), step_(step), rows_(settings.rows) {
  Arrange();
}

std::string BatchOrder::GoOnFrom(const Json& saved, absl::FunctionRef<uint64_t()> stored_checksum) {
  const Json& batch = Member(saved, "batch");
  if (!batch.is_number_integer() || batch <= 0) return "";
  const Json now = Position();
  const auto differs = [&](const char* key) { return Member(saved, key) != now[key]; };
  if (differs("step")) return "the run has taken steps elsewhere";
  if (differs("batch_size")) return "the batch size was " + DumpJson(Member(saved, "batch_size"));
  if (differs("shuffle")) return settings_.shuffle ? "the last had --no-shuffle" : "the last was shuffled";
  if (differs("seed") && settings_.shuffle) return "the seed was " + DumpJson(Member(saved, "seed"));
  if ((differs("data") && Member(saved, "data") != ChecksumText(stored_checksum())) || batch >= batches_per_epoch())
    return "the last was on other data";
  batch_ = batch;
  Arrange();
  return "";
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

void BatchOrder::GoBack(int64_t batches) {
  step_ -= batches;
  batch_ = (batch_ + batches_per_epoch() - batches % batches_per_epoch()) % batches_per_epoch();
  Arrange();
}

Json BatchOrder::Position() const {
  return {{"data", ChecksumText(settings_.data_checksum)},
          {"batch_size", settings_.batch_size},
          {"shuffle", settings_.shuffle},
          {"seed", settings_.seed},
          {"step", step_},
          {"batch", batch_}};
}

}  // namespace onnx_resume
