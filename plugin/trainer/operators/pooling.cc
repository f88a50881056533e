// Max pooling and its gradient, without a tensor of indices. Images have their channels last.
#include <algorithm>

#include "optimizers/kernel/simd.h"
#include "plugin/trainer/operators/sliding_window.h"

namespace onnx_resume {
namespace {

// The input is x. With the gradient of y as a second one, it gives that of x, in which the first of equal elements
// wins.
class MaxPooling {
 public:
  explicit MaxPooling(AttributeReader attribute) : window_(attribute), taps_(ElementCount(window_.size)) {}

  void operator()(OperatorCall& call) {
    const OperatorCall::Input& x = call.inputs.at(0);
    const bool is_gradient = call.inputs.size() > 1;
    const int64_t channels = x.shape.back();
    const Shape y = is_gradient ? call.inputs[1].shape : window_.ShapeOfResult(x.shape, channels);
    if (const Shape extents(x.shape.begin() + 1, x.shape.end() - 1); extents != extents_)
      ListPositions(extents, Shape(y.begin() + 1, y.end() - 1));
    float* const result = call.Output(0, is_gradient ? x.shape : y);
    const int64_t wide = ElementCount(extents_) * channels;
    const int64_t narrow = std::ssize(positions_) / taps_ * channels;
    call.ParallelFor(wide > 0 ? x.shape[0] : 0, [&](int64_t image) {
      const float* const own = x.floats() + image * wide;
      is_gradient ? Spread(own, call.inputs[1].floats() + image * narrow, channels, result + image * wide)
                  : Pool(own, channels, result + image * narrow);
    });
  }

 private:
  // For each window and each vector of channels, gives `work` the largest elements and their offset in y.
  template <typename Work>
  void ForEachWindow(const float* x, int64_t channels, const Work& work) const {
    for (int64_t place = 0; place * taps_ < std::ssize(positions_); ++place) {
      const auto window = std::span(positions_).subspan(place * taps_, taps_);
      ForEachVector(channels, [&]<typename V>(V simd, auto load, auto store) {
        typename V::Vector largest;
        typename V::Vector tap;
        load(largest, x + window[0] * channels);
        for (const int64_t position : window.subspan(1)) {
          load(tap, x + position * channels);
          V::Max(largest, tap);
        }
        work(simd, load, store, largest, window, place * channels);
      });
    }
  }

  void Pool(const float* x, int64_t channels, float* y) const {
    ForEachWindow(x, channels,
                  [&](auto, auto, auto store, const auto& largest, auto, int64_t at) { store(y + at, largest); });
  }

  void Spread(const float* x, const float* gradient, int64_t channels, float* result) const {
    std::fill_n(result, ElementCount(extents_) * channels, 0);
    ForEachWindow(x, channels, [&]<typename V>(V, auto load, auto store, const auto& largest, auto window, int64_t at) {
      using Vector = V::Vector;
      Vector left;
      Vector tap;
      Vector sum;
      load(left, gradient + at);
      for (const int64_t position : window) {
        load(tap, x + position * channels);
        load(sum, result + position * channels);
        V::Choose(If::kLess, sum, tap, largest, sum, sum + left);
        V::Choose(If::kLess, left, tap, largest, left, Vector{});
        store(result + position * channels, sum);
      }
    });
  }

  void ListPositions(const Shape& extents, const Shape& places) {
    extents_.clear();
    positions_.clear();
    const Ints place_strides = RowMajorStrides(places);
    const Ints tap_strides = RowMajorStrides(window_.size);
    for (int64_t place = 0; place < ElementCount(places); ++place) {
      for (int64_t tap = 0; tap < taps_; ++tap) {
        int64_t& position = positions_.emplace_back();
        for (size_t axis = 0; axis < extents.size(); ++axis) {
          position = position * extents[axis] + PositionOf(axis, place / place_strides[axis] % places[axis],
                                                           tap / tap_strides[axis] % window_.size[axis], extents[axis]);
        }
      }
    }
    extents_ = extents;
  }

  // A tap in the padding stands for the nearest one of its window that is not.
  int64_t PositionOf(size_t axis, int64_t place, int64_t tap, int64_t extent) const {
    const int64_t dilation = window_.dilations[axis];
    int64_t position = place * window_.strides[axis] - window_.before[axis] + tap * dilation;
    while (position < 0) position += dilation;
    while (position >= extent) position -= dilation;
    return std::max<int64_t>(position, 0);
  }

  SlidingWindow window_;
  int64_t taps_;
  Shape extents_;
  Ints positions_;  // For each place and then each tap.
};

}  // namespace

Operator NewMaxPooling(AttributeReader attribute) { return MaxPooling(attribute); }

}  // namespace onnx_resume
