#include <algorithm>
#include <numeric>

#include "base/refusal.h"
#include "optimizers/kernel/buffer.h"
#include "tests/support/tensors.h"

namespace onnx_resume::testing {
namespace {

Tensor Counting(const Shape& shape) {
  Ints numbers(ElementCount(shape));
  std::iota(numbers.begin(), numbers.end(), 0);
  return Tensor::FromInts(shape, numbers).Cast(DType::kInt32).InMemory();
}

// Where each element of the transposed tensor was.
Ints Origins(const Shape& shape, const Ints& permutation) {
  const Ints strides = RowMajorStrides(shape);
  Ints origins = {0};
  for (const int64_t axis : permutation) {
    Ints finer;
    for (const int64_t origin : origins) {
      for (int64_t i = 0; i < shape[axis]; ++i) finer.push_back(origin + i * strides[axis]);
    }
    origins = std::move(finer);
  }
  return origins;
}

TEST_CASE("Transposing in blocks puts every element in its place") {
  for (const Shape& shape : {Shape{3, 1, 5, 2}, {33, 70, 41}, {1500, 1700}}) {
    const Tensor tensor = Counting(shape);
    Ints permutation(shape.size());
    std::iota(permutation.begin(), permutation.end(), 0);
    do {
      CHECK(std::ranges::equal(tensor.Transposed(permutation).ToInts(), Origins(shape, permutation)));
    } while (std::ranges::next_permutation(permutation).found);
  }
  // One row of it is more than a band.
  CHECK(std::ranges::count(Tensor::Filled(DType::kFloat64, {2, 200'000}, 3).ToDoubles(), 3.0) == 400'000);
}

TEST_CASE("Large derived tensors are computed as they are read, and own their memory on request") {
  std::vector<float> memory(60'000, 1.5F);
  const Bytes borrowed = Bytes::Borrow({reinterpret_cast<const char*>(memory.data()), 4 * memory.size()});
  const Tensor derived = Tensor::View(DType::kFloat32, {600, 100}, borrowed).Affine(2, 1).Cast(DType::kInt64);
  const Tensor owned = derived.Owned();
  memory[45'000] = 10;
  CHECK(derived.Rows(450, 550).ToInts()[0] == 21);
  CHECK(derived.Transposed({1, 0}).ToInts()[450] == 21);
  CHECK(owned.Rows(450, 550).ToInts()[0] == 4);
}

TEST_CASE("No way of reading a tensor passes its checksum by") {
  const Tensor whole = Counting({1000, 1000});
  const auto damaged = [&] { return whole.Expecting(whole.Checksum() + 1, Corrupt("wrong")); };
  CHECK(whole.Expecting(whole.Checksum(), Corrupt("wrong")).Transposed({1, 0}).ToInts()[1] == 1000);
  CHECK_THROWS_AS(damaged().Checksum(), Refusal);
  CHECK_THROWS_AS(damaged().Contiguous(), Refusal);
  CHECK_THROWS_AS(damaged().Rows(0, 1).ToInts(), Refusal);
  CHECK_THROWS_AS(damaged().Transposed({1, 0}).Reshaped({1'000'000}).Checksum(), Refusal);
  CHECK_THROWS_AS(damaged().Cast(DType::kFloat16).Verify(), Refusal);
}

TEST_CASE("Each type's largest number is finite") {
  for (const auto& [dtype, largest] : {std::pair{DType::kFloat16, 65504.0},
                                       {DType::kBFloat16, 3.3e38},
                                       {DType::kFloat32, 3.4e38},
                                       {DType::kFloat64, 1.7e308}}) {
    CHECK(IsFinite(Tensor::Filled(dtype, {99}, -largest)));
    CHECK_FALSE(IsFinite(Tensor::Filled(dtype, {99}, -INFINITY)));
    CHECK_FALSE(IsFinite(Tensor::Filled(dtype, {99}, NAN)));
    CHECK(IsBelow(Tensor::Scalar(dtype, 7.5), 3));
    CHECK_FALSE(IsBelow(Tensor::Scalar(dtype, 8), 3));
  }
}

}  // namespace
}  // namespace onnx_resume::testing
