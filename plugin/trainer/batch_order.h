#pragma once

#include <span>

#include "base/json.h"
#include "base/tensor.h"

namespace onnx_resume {

// Which rows make each batch. An epoch's order depends only on the seed and on the step at which the epoch began.
class BatchOrder {
 public:
  struct Settings {
    uint64_t data_checksum;
    int64_t rows;
    int64_t batch_size;
    bool shuffle;
    int64_t seed;
  };

  // At the start of an epoch.
  BatchOrder(const Settings& settings, int64_t step);
  // Goes on with the epoch of a saved Position, or else says what has changed since. Format 1 has the checksum of the
  // arrays as their file stores them.
  std::string GoOnFrom(const Json& saved, absl::FunctionRef<uint64_t()> stored_checksum);

  int64_t batches_per_epoch() const { return (settings_.rows + settings_.batch_size - 1) / settings_.batch_size; }
  int64_t batch_in_epoch() const { return batch_; }

  // The last batch of an epoch may be smaller.
  std::span<const int64_t> Rows() const;
  void Advance();
  void GoBack(int64_t batches);
  Json Position() const;

 private:
  void Arrange();

  Settings settings_;
  int64_t step_;
  int64_t batch_ = 0;
  Ints rows_;
};

}  // namespace onnx_resume
