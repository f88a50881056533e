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

template <typename Formula>
void Binary(Array& result, ArrayOperand a, ArrayOperand b, Formula formula) {
  const int64_t count = result.size();
  if (a.data && b.data) {
    result = formula(ConstArray(a.data, count), ConstArray(b.data, count));
  } else if (a.data) {
    result = formula(ConstArray(a.data, count), Eigen::ArrayXf::Constant(count, b.scalar));
  } else {
    result = formula(Eigen::ArrayXf::Constant(count, a.scalar), ConstArray(b.data, count));
  }
}

void Copy(Array& result, ArrayOperand source) {
  if (!source.data) {
    result.setConstant(source.scalar);
  } else if (source.data != result.data()) {
    result = ConstArray(source.data, result.size());
  }
}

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

void ApplyElementwise(Op op, float* result, int64_t count, ArrayOperand a, ArrayOperand b, ArrayOperand c) {
  Array out(result, count);
  const ConstArray x(a.data, count);
  // NOLINTBEGIN(bugprone-branch-clone)
  switch (op) {
    case Op::kAdd: return Binary(out, a, b, [](const auto& p, const auto& q) { return p + q; });
    case Op::kSub: return Binary(out, a, b, [](const auto& p, const auto& q) { return p - q; });
    case Op::kMul: return Binary(out, a, b, [](const auto& p, const auto& q) { return p * q; });
    case Op::kDiv: return Binary(out, a, b, [](const auto& p, const auto& q) { return p / q; });
    case Op::kMax:
      return Binary(out, a, b, [](const auto& p, const auto& q) { return p.template max<Eigen::PropagateNaN>(q); });
    case Op::kMin:
      return Binary(out, a, b, [](const auto& p, const auto& q) { return p.template min<Eigen::PropagateNaN>(q); });
    case Op::kPow: return Binary(out, a, b, [](const auto& p, const auto& q) { return p.pow(q); });
    case Op::kNeg: out = -x; return;
    case Op::kAbs: out = x.abs(); return;
    case Op::kSign: out = x.sign(); return;
    case Op::kSqrt: out = x.sqrt(); return;
    case Op::kCast:
    case Op::kIdentity:
    case Op::kReshape: return Copy(out, a);
    case Op::kWhere:
      if (!a.data) return Copy(out, a.scalar != 0 ? b : c);
      break;
    default: break;
  }
  // NOLINTEND(bugprone-branch-clone)
  // No rule spends its time in the remaining operations.
  const auto at = [](ArrayOperand operand, int64_t i) { return operand.data ? operand.data[i] : operand.scalar; };
  for (int64_t i = 0; i < count; ++i) {
    result[i] = static_cast<float>(EvaluateScalar(op, DType::kFloat64, at(a, i), at(b, i), at(c, i)));
  }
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
