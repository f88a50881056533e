// Operators that work on whole rows: softmax, and the gradient of a lookup.
#include <algorithm>
#include <limits>

#include "base/refusal.h"
#include "optimizers/kernel/vector_math.h"
#include "plugin/trainer/operators/operators.h"

namespace onnx_resume {
namespace {

// Gives each task a range of the rows.
void ForRanges(OperatorCall& call, int64_t rows, int64_t width, absl::FunctionRef<void(int64_t, int64_t)> work) {
  constexpr int64_t kLeastTask = 1 << 15;
  const int64_t tasks = std::min({rows, rows * width / kLeastTask + 1, int64_t{4} * call.threads});
  call.ParallelFor(tasks, [&](int64_t task) { work(rows * task / tasks, rows * (task + 1) / tasks); });
}

template <typename V>
void SoftmaxOfRow(const float* x, int64_t width, float* y) {
  using Vector = V::Vector;
  const int64_t whole = width - width % V::kCount;
  const size_t rest = (width - whole) * sizeof(float);
  Vector last = Vector{} - std::numeric_limits<float>::infinity();
  std::memcpy(&last, x + whole, rest);
  Vector lanes = last;
  for (int64_t i = 0; i < whole; i += V::kCount) {
    const Vector own = V::At(x + i);
    V::Choose(If::kLess, lanes, lanes, own, own, lanes);
  }
  float largest = lanes[0];
  for (int i = 1; i < V::kCount; ++i) largest = std::max(largest, lanes[i]);

  VectorMath<V>::Exp(last -= largest);
  lanes = last;
  for (int64_t i = 0; i < whole; i += V::kCount) {
    Vector own = V::At(x + i) - largest;
    VectorMath<V>::Exp(own);
    V::At(y + i) = own;
    lanes += own;
  }
  float sum = 0;
  for (int i = 0; i < V::kCount; ++i) sum += lanes[i];
  for (int64_t i = 0; i < whole; i += V::kCount) V::At(y + i) *= 1 / sum;
  std::memcpy(y + whole, &(last *= 1 / sum), rest);
}

// ONNX Runtime's is five times as slow on the masked half of causal attention.
void Softmax(OperatorCall& call) {
  const OperatorCall::Input& x = call.inputs.at(0);
  float* const y = call.Output(0, x.shape);
  const int64_t width = x.shape.back();
  ForRanges(call, width > 0 ? ElementCount(x.shape) / width : 0, width, [&](int64_t begin, int64_t end) {
    Vectorized([&]<typename V>(V) {
      for (int64_t row = begin; row < end; ++row) SoftmaxOfRow<V>(x.floats() + row * width, width, y + row * width);
    });
  });
}

// The inputs are the updates, an index for each of their items along the axis, and the result's extent there.
void ScatterAdd(OperatorCall& call, int64_t axis) {
  const OperatorCall::Input& updates = call.inputs.at(0);
  const std::span<const int64_t> indices = call.inputs.at(1).integers();
  Shape shape = updates.shape;
  const int64_t extent = call.inputs.at(2).integers()[0];
  const int64_t count = std::exchange(shape.at(axis), extent);
  const auto is_inside = [&](int64_t index) { return index >= -extent && index < extent; };
  if (std::ssize(indices) != count || !std::ranges::all_of(indices, is_inside))
    Refuse(Invalid("an index is out of range for an axis of ", extent));
  float* const result = call.Output(0, shape);
  const int64_t width = ElementCount({shape.begin() + axis + 1, shape.end()});
  ForRanges(call, ElementCount({shape.begin(), shape.begin() + axis + 1}), width, [&](int64_t begin, int64_t end) {
    std::fill(result + begin * width, result + end * width, 0);
    for (int64_t outer = begin / extent; outer * extent < end; ++outer) {
      for (int64_t item = 0; item < count; ++item) {
        const int64_t row = outer * extent + indices[item] + (indices[item] < 0 ? extent : 0);
        const float* const update = updates.floats() + (outer * count + item) * width;
        float* const sum = result + row * width;
        if (row >= begin && row < end) std::transform(update, update + width, sum, sum, std::plus<>());
      }
    }
  });
}

}  // namespace

Operator NewSoftmax(AttributeReader /*attribute*/) { return Softmax; }

Operator NewScatterAdd(AttributeReader attribute) {
  return [axis = attribute("axis").at(0)](OperatorCall& call) { ScatterAdd(call, axis); };
}

}  // namespace onnx_resume
