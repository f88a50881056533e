#include "optimizers/kernel/array_ops.h"

#include <Eigen/Core>
#include <Eigen/ThreadPool>
#include <algorithm>
#include <atomic>

#include "optimizers/program.h"

namespace onnx_resume {
namespace {

using Array = Eigen::Map<Eigen::ArrayXf>;
using ConstArray = Eigen::Map<const Eigen::ArrayXf>;
using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// Strides over `full` for a tensor of the shape `part`, which has 1 or nothing where it is repeated.
Ints RepeatingStrides(Shape part, const Shape& full) {
  part.insert(part.begin(), full.size() - part.size(), 1);
  Ints strides = RowMajorStrides(part);
  for (size_t axis = 0; axis < part.size(); ++axis) strides[axis] *= part[axis] == 1 ? 0 : 1;
  return strides;
}

// Calls visit(row-major position, strided position) for each element.
template <typename Visitor>
void Walk(const Shape& shape, const Ints& strides, Visitor visit) {
  Ints index(shape.size(), 0);
  int64_t offset = 0;
  for (int64_t position = 0, count = ElementCount(shape); position < count; ++position) {
    visit(position, offset);
    for (size_t axis = shape.size(); axis-- > 0;) {
      offset += strides[axis];
      if (++index[axis] < shape[axis]) break;
      offset -= strides[axis] * std::exchange(index[axis], 0);
    }
  }
}

}  // namespace

struct ThreadPool::Workers {
  explicit Workers(int count) : pool(count, /*allow_spinning=*/false) {}
  Eigen::ThreadPool pool;
};

ThreadPool::ThreadPool(int threads) : workers_(threads > 1 ? std::make_unique<Workers>(threads - 1) : nullptr) {}
ThreadPool::~ThreadPool() = default;

void ThreadPool::ParallelFor(int64_t count, absl::FunctionRef<void(int64_t)> task) {
  std::atomic<int64_t> next = 0;
  const auto drain = [&] {
    for (int64_t i = next++; i < count; i = next++) task(i);
  };
  const auto helpers =
      static_cast<unsigned>(std::clamp<int64_t>(count - 1, 0, workers_ ? workers_->pool.NumThreads() : 0));
  Eigen::Barrier done(helpers);
  for (unsigned i = 0; i < helpers; ++i) {
    workers_->pool.Schedule([&] {
      drain();
      done.Notify();
    });
  }
  drain();
  done.Wait();
}

void ApplyElementwise(Op op, float* result, int64_t count, const float* a, const float* b) {
  Array out(result, count);
  const ConstArray x(a, count);
  const ConstArray y(b, count);
  switch (op) {
    case Op::kPow: out = x.pow(y); return;
    case Op::kSign: out = x.sign(); return;
    default: break;
  }
  // No rule spends its time in the remaining operations.
  for (int64_t i = 0; i < count; ++i)
    result[i] = static_cast<float>(EvaluateScalar(op, DType::kFloat64, a[i], b ? b[i] : 0));
}

double SumElements(const float* data, int64_t count) { return ConstArray(data, count).sum(); }

void SumAxes(const float* data, const Shape& shape, const Ints& axes, float* result) {
  Shape kept = shape;
  for (const int64_t axis : axes) kept[axis] = 1;
  Eigen::ArrayXd sums = Eigen::ArrayXd::Zero(ElementCount(kept));
  Walk(shape, RepeatingStrides(kept, shape), [&](int64_t from, int64_t to) { sums[to] += data[from]; });
  Array(result, sums.size()) = sums.cast<float>();
}

void ExpandTo(const float* data, const Shape& shape, const Shape& result_shape, float* result) {
  Walk(result_shape, RepeatingStrides(shape, result_shape), [&](int64_t to, int64_t from) { result[to] = data[from]; });
}

void TransposeTo(const float* data, const Shape& shape, const Ints& permutation, float* result) {
  const Ints source_strides = RowMajorStrides(shape);
  Shape result_shape;
  Ints strides;
  for (const int64_t axis : permutation) {
    result_shape.push_back(shape[axis]);
    strides.push_back(source_strides[axis]);
  }
  Walk(result_shape, strides, [&](int64_t to, int64_t from) { result[to] = data[from]; });
}

void MultiplyMatrices(const float* a, const Shape& a_shape, const float* b, int64_t columns, float* result,
                      ThreadPool& pool) {
  constexpr int64_t kBandRows = 128;
  const int64_t rows = a_shape[0];
  const Eigen::Map<const Matrix> left(a, rows, a_shape[1]);
  const Eigen::Map<const Matrix> right(b, a_shape[1], columns);
  Eigen::Map<Matrix> product(result, rows, columns);
  pool.ParallelFor((rows + kBandRows - 1) / kBandRows, [&](int64_t band) {
    const int64_t first = band * kBandRows;
    const int64_t height = std::min(kBandRows, rows - first);
    product.middleRows(first, height).noalias() = left.middleRows(first, height) * right;
  });
}

}  // namespace onnx_resume
