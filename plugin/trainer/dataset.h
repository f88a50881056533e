#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "converters/containers/data_files.h"
#include "onnx_ext/model.h"

namespace onnx_resume {

// The array for inputs[position], with its own name, checked against that input and of its rank.
NamedTensor ArrayFor(const Arrays& arrays, const std::vector<ValueInfo>& inputs, size_t position,
                     size_t model_input_count);

// The tensor for each of `inputs`, of its type. A sole input may be called x, and a sole target y.
std::vector<Tensor> InOrder(const std::vector<NamedTensor>& given, const std::vector<ValueInfo>& inputs,
                            size_t model_input_count);

// Other arrays are passed over, but whoever gives weights for samples or classes expects them to count.
void RefuseUnusedWeights(const std::string& name, const Tensor& array, const std::vector<ValueInfo>& inputs);

// Arrays that are bound to the inputs of a step and checked against them.
class Dataset {
 public:
  // The first `model_input_count` of `inputs` are the model's; the rest are targets.
  static Dataset Open(const DataFiles& files, const std::vector<ValueInfo>& inputs, size_t model_input_count,
                      int64_t batch_size);

  int64_t rows() const { return rows_; }
  bool takes_any_batch_size() const { return takes_any_batch_size_; }
  // Of the arrays in use: in the types of the inputs, and in those of the file.
  uint64_t Checksum() const { return ChecksumOf(/*as_stored=*/false); }
  uint64_t StoredChecksum() const { return ChecksumOf(/*as_stored=*/true); }

  // One tensor for each input, of its type.
  std::vector<Tensor> Batch(std::span<const int64_t> rows) const;

 private:
  struct Column {
    DType dtype;
    std::vector<Tensor> shards = {};  // Row-major, and of the input's rank.
    Ints ends = {};                   // Of each one's rows. Empty for a scalar, which every batch gets whole.

    void Add(const Tensor& shard);
    Tensor Gather(std::span<const int64_t> rows) const;
  };

  uint64_t ChecksumOf(bool as_stored) const;

  std::vector<Column> columns_;
  int64_t rows_ = 0;
  bool takes_any_batch_size_ = true;
};

}  // namespace onnx_resume
